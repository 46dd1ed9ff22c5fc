"""The one clock from which a search reads its deadline and all its timings."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from pathlib import Path
from time import monotonic

import torch

from profiler.measure.timing import time_single_call
from profiler.workload.passes import Call

CARD_LOCK = "FUSEPROF_CARD_LOCK"


class Clock:
    """Searches that name the same file in `FUSEPROF_CARD_LOCK` take turns on the card."""

    def __init__(self) -> None:
        self._waited_s, self._has_turn = 0.0, False

    def now(self) -> float:
        """Returns a time in seconds, which stands still while the search waits for its turn."""
        return monotonic() - self._waited_s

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

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other searches from timing anything meanwhile. Turns may nest."""
        if self._has_turn or not (path := os.environ.get(CARD_LOCK)):
            yield
            return
        import fcntl  # Windows has none.

        with Path(path).open("a") as file:
            start = monotonic()
            fcntl.flock(file, fcntl.LOCK_EX)
            self._waited_s += monotonic() - start
            self._has_turn = True
            try:
                yield
            finally:
                self._has_turn = False


# A test sets this to a clock of its own, so that nothing depends on winning a race.
MAKE_CLOCK: ContextVar[Callable[[], Clock]] = ContextVar("make_clock", default=Clock)
