"""Splits each step into parts that add up to it."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from profiler.explain.steps.intervals import covered_by, layered, pieces
from profiler.explain.steps.loop import (
    BACKWARD,
    COMMUNICATION,
    COMPILING,
    COPIES,
    DATA,
    FORWARD,
    OPTIMISER,
    OTHER,
    PYTHON,
    SYNCS,
    Loop,
    is_warm_up,
)
from profiler.trace.spans import SpanKind

IDLE = "idle: "


class StepBreakdown(msgspec.Struct):
    """One step. On a GPU, a part is its work for a phase, or its idle time during one."""

    step: int | None
    total_us: float
    parts: dict[str, float]


def step_breakdowns(loop: Loop) -> list[StepBreakdown]:
    """Gives each moment to the GPU's computing, or else to a transfer, or else to the host."""
    if loop.whole and loop.events:  # The GPU may do these steps while the host is in others.
        numbers = {window.number for window in loop.windows}
        return [it for it in step_breakdowns(loop.whole) if it.step in numbers]
    phases = loop.phases
    host = {
        COMPILING: phases[COMPILING],
        DATA: phases[DATA],
        COPIES: covered_by(event.launch for event in loop.copies if event.launch),
        SYNCS: loop.time_in(SpanKind.SYNC),
        # DDP waits for the other ranks after its last backward op, which may be inside a closure.
        COMMUNICATION: loop.time_in(SpanKind.COMMUNICATION).without(phases[BACKWARD]),
        OPTIMISER: phases[OPTIMISER],
        BACKWARD: phases[BACKWARD],
        OTHER: phases[OTHER],
        FORWARD: phases[FORWARD],
    }
    # Where the device's events are missing, its idle time is unknown, so the host's is shown.
    prefix = IDLE if loop.events else ""
    layers = {prefix + name: times for name, times in host.items()}
    cuts, names = layered(loop.transfers | layers if prefix else layers, prefix + PYTHON)
    steps = []
    for window in loop.paced:
        parts = Counter(
            {name: times.within(window.start, window.end) for name, times in loop.computing.items()}
        )
        for start, end, name in pieces(cuts, names, window.start, window.end):
            parts[name] += end - start - loop.computing_within(start, end)
        in_us = {name: time / 1e3 for name, time in parts.most_common() if time}
        steps.append(StepBreakdown(window.number, (window.end - window.start) / 1e3, in_us))
    return steps


def steady_steps(steps: Sequence[StepBreakdown]) -> Sequence[StepBreakdown]:
    """Leaves out a first step that is a warm-up."""
    return steps[1:] if is_warm_up([step.total_us for step in steps]) else steps


def mean_parts(steps: Sequence[StepBreakdown]) -> dict[str, float]:
    """Returns the parts of the mean step, the longest first. A warm-up step is left out."""
    steps = steady_steps(steps)
    totals: dict[str, float] = {}
    for step in steps:
        for name, time_us in step.parts.items():
            totals[name] = totals.get(name, 0) + time_us / len(steps)
    return dict(sorted(totals.items(), key=lambda part: -part[1]))


def idle_us(parts: dict[str, float]) -> float:
    """Returns how long the GPU was idle."""
    return sum(time_us for name, time_us in parts.items() if name.startswith(IDLE))
