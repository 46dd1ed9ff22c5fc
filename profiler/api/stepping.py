"""Marks the end of a step. It imports nothing heavy, so that it can stay in a program."""

from profiler.jobs.loops.listeners import announce


def step() -> None:
    """End a step, under `fuseprof run` or inside `record`. Anywhere else it does nothing."""
    announce("step")
