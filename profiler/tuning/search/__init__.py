"""Finds a plan: the candidates of each layer, whole plans, and a race against the original."""
