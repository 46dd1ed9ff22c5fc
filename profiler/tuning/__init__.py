"""Rewrites, the search over them, and the file that hands the winner over."""
