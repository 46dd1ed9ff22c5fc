"""Applies a plan. Nothing here holds a weight: each call reads the model's own."""
