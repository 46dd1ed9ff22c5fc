"""Decodes kernel names into a library, a role, an algorithm and a dtype."""
