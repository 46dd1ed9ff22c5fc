"""Narrows a trace to some of its profiler steps."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from profiler.errors import InputError
from profiler.trace.events import Trace


def select_steps(trace: Trace, wanted: Sequence[range]) -> Trace:
    """Keeps the work that the host began in these steps, even if the device ran it later."""
    if not trace.steps:
        raise InputError(
            "it has no profiler steps. Leave out --steps, or record with a schedule and "
            "call step() after each iteration."
        )
    for numbers in wanted:
        if not any(step.number in numbers for step in trace.steps):
            raise InputError(
                f"it has no step {numbers.start}. Choose from steps {trace.steps[0].number} "
                f"to {trace.steps[-1].number}."
            )
    steps = [step for step in trace.steps if any(step.number in numbers for numbers in wanted)]
    starts = [step.start for step in steps]
    ends = list(accumulate((step.end for step in steps), max))  # Merged ranks' steps overlap.

    def inside(time: int) -> bool:
        index = bisect_right(starts, time)
        return index > 0 and time < ends[index - 1]

    return msgspec.structs.replace(
        trace,
        whole=trace.whole or trace,
        steps=steps,
        ops=[op for op in trace.ops if inside(op.start)],
        spans=[span for span in trace.spans if inside(span.start)],
        annotations=[it for it in trace.annotations if inside(it.start)],
        launches=[launch for launch in trace.launches if inside(launch.start)],
        events=[e for e in trace.events if inside((e.launch or e.op or e).start)],
    )
