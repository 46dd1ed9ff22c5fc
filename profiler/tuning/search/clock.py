"""The one clock from which a search reads its deadline and all its timings."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import pairwise
from time import monotonic

import torch

from profiler.measure.timing import time_single_call
from profiler.workload.passes import Call


class Clock:
    """Tells the time, and times calls."""

    def now(self) -> float:
        """Returns a time in seconds."""
        return monotonic()

    def seconds(self, call: Call, count: int, device: torch.device, name: Sequence[str]) -> float:
        """Returns the mean time of so many calls in a row. `name` lists their rewrites."""

        def block() -> None:
            for _ in range(count):
                call()

        return time_single_call(block, device).total_s / count

    def replay_seconds(self, graph: torch.cuda.CUDAGraph, count: int, name: Sequence[str]) -> float:
        """Returns the time of the quickest of so many replays in a row, by the card's own clock.

        A busy host changes none of them, and another process on the card only some.
        """
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return float(min(start.elapsed_time(end) for start, end in pairwise(events))) / 1000

    def turn(self) -> AbstractContextManager[None]:
        """Surrounds each timing that other work on the card would spoil. Turns may nest."""
        return nullcontext()


# A test sets a clock of its own, so that nothing depends on winning a race. So does a benchmark
# whose searches take turns on one card.
MAKE_CLOCK: ContextVar[Callable[[], Clock]] = ContextVar("make_clock", default=Clock)
