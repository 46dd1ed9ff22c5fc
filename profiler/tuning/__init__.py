"""Searches for a plan of rewrites that makes a call faster, checks it, and applies it."""
