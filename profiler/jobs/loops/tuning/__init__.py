"""Tunes the modules of a running script, or applies a plan to them, from inside its process."""
