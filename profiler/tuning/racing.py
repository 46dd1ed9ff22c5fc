"""The quick timings that rank candidates, and the race that judges the winner."""

from collections.abc import Sequence
from math import ceil
from statistics import median, quantiles
from typing import NamedTuple

import torch

from profiler.measure.timing import time_one
from profiler.tuning.runtime.applying import Wrapper, wrapped
from profiler.workload.passes import Call

LEAST_GAIN = 1.03
_QUICK_BLOCK, _RACE_BLOCK = 0.005, 0.03  # seconds
_LONG_CALL = 0.2
_GRAPHED_CALLS, _SHORT_CALL = 10, 0.001


class Race(NamedTuple):
    original: float  # seconds
    tuned: float
    noise: float  # the two interquartile ranges, each as a share of its median

    @property
    def won(self) -> bool:
        return self.original / self.tuned > max(LEAST_GAIN, 1 + self.noise)


def quick_seconds(call: Call, device: torch.device) -> float:
    """The least of a few blocks, since noise only adds. The call has run before."""
    once = time_one(call, device)[0]
    if once > _LONG_CALL:
        return once
    return min(_block(call, ceil(_QUICK_BLOCK / once), device) for _ in range(3))


def layer_seconds(call: Call, device: torch.device, wrappers: Sequence[Wrapper]) -> float:
    """On a GPU, in a CUDA graph: a lone layer's host time would hide its kernels'."""
    if time_one(call, device)[0] > _LONG_CALL and (again := time_one(call, device)[0]) > _LONG_CALL:
        return again  # autotuning it could take minutes
    if not wrappers:
        return quick_seconds(call, device)
    token, repeats = torch.empty(0, device=device), 1

    def run(_: torch.Tensor) -> list[torch.Tensor]:
        for _count in range(repeats):
            call()
        return []

    *before, graph = wrappers
    warm = wrapped(run, before, [token])
    warm(token)
    repeats = _GRAPHED_CALLS if time_one(lambda: warm(token), device)[0] < _SHORT_CALL else 1
    replay = graph(warm, [token])
    return quick_seconds(lambda: replay(token), device) / repeats


def race(original: Call, tuned: Call, device: torch.device) -> Race:
    """In turns, so that a drifting clock or a busy neighbour slows both alike."""
    calls = [original, tuned]
    once = [min(time_one(call, device)[0] for _ in range(2)) for call in calls]
    times: list[list[float]] = [[], []]
    for turn in range(5 if sum(once) > _LONG_CALL else 11):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(_block(calls[side], ceil(_RACE_BLOCK / once[side]), device))
    spreads = [(q[2] - q[0]) / q[1] for q in (quantiles(t, method="inclusive") for t in times)]
    return Race(median(times[0]), median(times[1]), sum(spreads))


def _block(call: Call, number: int, device: torch.device) -> float:
    def block() -> None:
        for _ in range(number):
            call()

    return time_one(block, device)[0] / number
