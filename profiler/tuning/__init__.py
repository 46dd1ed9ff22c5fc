"""Searches for rewrites that make a call faster, checks them, and emits the winner as a file."""
