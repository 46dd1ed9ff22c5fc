"""Looks at a process's live tensors: what they are, who keeps them, and why memory ran out."""
