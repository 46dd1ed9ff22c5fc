"""Compares a rewritten layer, or a whole tuned call, with a reference."""
