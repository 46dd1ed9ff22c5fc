"""Compares two runs, traces or classic tables."""
