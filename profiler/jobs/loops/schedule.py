"""Decides from a loop's first steps how many to time and to record."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean, median

import msgspec

from profiler.jobs.loops.step_clock import Loading, StepTime

_MIN_SETTLING_STEPS, _MAX_SETTLING_S, _STILL_FALLING = 5, 4, 0.9
_TIMED_STEPS, _MIN_TIMED_STEPS, _MAX_TIMING_S = 8, 3, 3
_MAX_DRAINING_S = 1.5
_RECORDED_STEPS, _MIN_RECORDED_STEPS, _RECORDING_S = 5, 2, 2.5
_LATEST = 6


class Schedule(msgspec.Struct, frozen=True):
    """It counts in steps, so that ranks which share it need not wait for each other."""

    last_timed: int  # The profiler starts after the step of this number.
    draining: int  # Workers load ahead during a pause, and this many steps use that up.
    recorded: int


def is_steady(steps: Sequence[StepTime]) -> bool:
    """Returns whether the latest steps compiled nothing, and are no faster than those before."""
    latest = steps[-_LATEST:]
    if not (half := len(latest) // 2) or any(step.compiled for step in latest[-half:]):
        return False
    times = [step.seconds for step in latest]
    return median(times[-half:]) >= _STILL_FALLING * min(times[:-half])


def schedule_after(
    steps: Sequence[StepTime], number: int, loading: Loading, recorded: int | None
) -> Schedule | None:
    """Returns the schedule once these steps have settled. `number` is that of the last."""
    enough = len(steps) >= max(_MIN_SETTLING_STEPS, loading.batches_ahead + 1)
    if not (enough and is_steady(steps)) and sum(it.seconds for it in steps) <= _MAX_SETTLING_S:
        return None
    latest, workers = steps[-max(min(len(steps) // 2, _LATEST), 1) :], loading.workers or 1
    step_s = fmean(step.seconds for step in latest)
    working_s = fmean(step.seconds - step.data_wait_s for step in latest)

    def fitting(seconds: float, each_s: float, least: int, most: int) -> int:
        return min(max(ceil(seconds / max(each_s, 1e-6)), least), most)

    # Workers deliver in turn, so only whole rounds of them give the mean wait.
    timed = ceil(_TIMED_STEPS / workers) * workers
    usual = max(_RECORDED_STEPS, min(workers, 2 * _RECORDED_STEPS))
    return Schedule(
        last_timed=number + fitting(_MAX_TIMING_S, step_s, _MIN_TIMED_STEPS, timed),
        draining=fitting(_MAX_DRAINING_S, working_s, 1, loading.batches_ahead + 1),
        recorded=recorded or fitting(_RECORDING_S, step_s, _MIN_RECORDED_STEPS, usual),
    )
