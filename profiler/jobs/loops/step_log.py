"""The steps that a recorder has seen, and what each is good for."""

from enum import Enum, auto
from statistics import fmean, median
from typing import NamedTuple

from profiler.jobs.loops.step_clock import Mark, StepTime, step_time

_MIN_GPU_TO_HOST = 0.5  # A lower ratio of the two clocks' medians shows that work comes in bursts.


class Use(Enum):
    """What a step is good for."""

    SETTLING = auto()
    TIMING = auto()
    RECORDING = auto()
    NOTHING = auto()  # A profiler was starting or had just stopped, or the program's own was on.


class Entry(NamedTuple):
    """One step."""

    number: int
    use: Use
    start: Mark
    end: Mark

    @property
    def on_host(self) -> StepTime:
        """The step by the host's clock, which needs no wait for the GPU."""
        return step_time(self.start._replace(event=None), self.end)


class StepLog:
    """A step's time follows its work on the GPU, and so is known only once that has been done."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._times: list[StepTime] = []

    def times(self, *uses: Use, wait: bool = True) -> dict[int, StepTime]:
        """Returns the steps of these uses by number. Without `wait`, only the finished ones."""
        for entry in self.entries[len(self._times) :]:
            if not wait and entry.end.event and not entry.end.event.query():
                break
            self._times.append(step_time(entry.start, entry.end))
        pairs = zip(self.entries, self._times, strict=False)
        return {entry.number: time for entry, time in pairs if entry.use in uses}

    def true_times(self, use: Use) -> dict[int, StepTime]:
        """Returns the steps of this use by the GPU's clock, or on a shared card by the host's.

        A shared card runs several steps in one burst, so most would seem to take no time.
        """
        on_gpu = self.times(use)
        on_host = {entry.number: entry.on_host for entry in self.entries if entry.use == use}
        gpu_s, host_s = (
            median([it.seconds for it in t.values()] or [0]) for t in (on_gpu, on_host)
        )
        return on_host if gpu_s < _MIN_GPU_TO_HOST * host_s else on_gpu

    def costs_s(self, wait: bool) -> tuple[dict[int, float], dict[int, float]]:
        """Returns the seconds of the timed steps and of the others, to look for costly ones in.

        Compiling and the loader have findings of their own. So steps that compiled are left out,
        and each step gets the mean wait for data, since workers deliver in bursts.
        """
        timed = self.times(Use.TIMING, wait=wait)
        others = self.times(Use.SETTLING, Use.RECORDING, Use.NOTHING, wait=wait)
        wait_s = fmean([step.data_wait_s for step in timed.values()] or [0])

        def evened(times: dict[int, StepTime]) -> dict[int, float]:
            kept = {number: step for number, step in times.items() if not step.compiled}
            return {n: max(it.seconds - it.data_wait_s, 0) + wait_s for n, it in kept.items()}

        return evened(timed), evened(others)
