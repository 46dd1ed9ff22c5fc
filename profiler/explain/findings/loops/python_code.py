"""The finding that one of the user's own functions holds the step, outside any of torch's ops."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops.step_costs import StepCosts
from profiler.explain.steps.intervals import Timed, covered_by, layered, pieces
from profiler.explain.steps.loop import BACKWARD, Loop, Window, starting_in
from profiler.trace.events import Op
from profiler.trace.spans import SpanKind

_MIN_SHARE = 0.2
_MIN_GAP_NS = 500_000  # Shorter times between ops are Python's ordinary overhead.
_POINTS_IN_A_GAP, _MAX_GAPS = 16, 500
_START = attrgetter("start")


def slow_python(costs: StepCosts) -> Finding | None:
    """The host spends long stretches in one function, in which it gives torch nothing to do."""
    by_function: dict[str, Counter[str]] = defaultdict(Counter)
    for line, time_ns in _time_by_line(costs.loop, _gaps(costs)):
        by_function[re.sub(r"\(\d+\): ", ": ", line)][line] += time_ns
    if not by_function:
        return None
    lines = max(by_function.values(), key=Counter.total)
    time_us = costs.per_step_us(lines.total())
    if not (cost_us := costs.charge(time_us, least=_MIN_SHARE)):
        return None
    [(where, _)] = lines.most_common(1)
    return Finding(
        "slow_python",
        f"The host works or waits outside torch's ops for {costs.share(time_us)}, at {where}.",
        cost_us,
        "Run that code less often, do its work with tensor ops, or move it to another process. If "
        "it prepares the batch, do that in a DataLoader with workers.",
        per_step=costs.loop.has_steps,
        where=where,
    )


def _gaps(costs: StepCosts) -> list[Window]:
    """Returns the long stretches of the steady steps in which the trace shows no known work."""
    loop = costs.loop
    if not (loop.lines and loop.has_steps):
        return []
    known = [SpanKind.DATA, SpanKind.SYNC, SpanKind.COMPILE, SpanKind.COMMUNICATION]
    work: list[Timed] = [*loop.ops, *loop.launches, *costs.explained]
    work += [span for kind in known for span in loop.spans[kind]]
    # DistributedDataParallel waits for its collectives as a backward pass ends, with no op.
    cuts, names = layered({"work": covered_by(work), "backward": loop.phases[BACKWARD]}, "")
    gaps = [
        Window(None, start, end)
        for step in loop.steady
        for start, end, name in pieces(cuts, names, step.start, step.end)
        if not name and end - start >= _MIN_GAP_NS
    ]
    return sorted(gaps, key=lambda gap: gap.start - gap.end)[:_MAX_GAPS]


def _time_by_line(loop: Loop, gaps: list[Window]) -> Iterator[tuple[str, int]]:
    """Shares each gap among the samples in it, or else among the innermost frames around it."""
    samples, frames = loop.samples_and_frames
    for gap in gaps:
        length = gap.end - gap.start
        if inside := starting_in(samples, gap):
            yield from ((sample.name, length // len(inside)) for sample in inside)
            continue
        for point in range(_POINTS_IN_A_GAP if frames else 0):
            time = gap.start + length * (2 * point + 1) // (2 * _POINTS_IN_A_GAP)
            if frame := _innermost(frames, time):
                yield frame.name, length // _POINTS_IN_A_GAP


def _innermost(frames: list[Op], time: int) -> Op | None:
    earlier = range(bisect_right(frames, time, key=_START) - 1, -1, -1)
    return next((frames[index] for index in earlier if frames[index].end > time), None)
