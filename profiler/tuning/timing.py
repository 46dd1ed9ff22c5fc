"""The quick timings that rank candidates, and the race that confirms the winner."""

from collections.abc import Sequence
from math import ceil
from statistics import median, quantiles
from typing import NamedTuple

import torch

from profiler.measure.timing import time_single_call
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.runtime.applying import apply_call_rewrites
from profiler.workload.passes import Call

MIN_GAIN = 1.03  # A smaller gain is not worth a rewrite.

_QUICK_BLOCK_S, _RACE_BLOCK_S = 0.005, 0.03
_SHORT_CALL_S, _LONG_CALL_S = 0.001, 0.2
_CALLS_PER_GRAPH = 10  # A short call is repeated in its graph, to dilute the graph's own launch.


class RaceResult(NamedTuple):
    """The medians of the original and the tuned call, timed in alternating blocks."""

    original_s: float
    tuned_s: float
    noise: float  # The sum of the two interquartile ranges, each as a share of its median.

    @property
    def won(self) -> bool:
        """Whether the tuned call is faster by more than both the noise and `MIN_GAIN`."""
        return self.original_s / self.tuned_s > max(MIN_GAIN, 1 + self.noise)


def quick_seconds(call: Call, device: torch.device) -> float:
    """Times a warm call as the fastest of a few blocks, since noise only ever adds time."""
    once = _time_block(call, 1, device)
    if once > _LONG_CALL_S:
        return once
    return min(_time_block(call, ceil(_QUICK_BLOCK_S / once), device) for _ in range(3))


def layer_seconds(call: Call, device: torch.device) -> float:
    """Times one layer. On a GPU this uses a CUDA graph, or host time would hide the kernels'."""
    if _time_block(call, 1, device) > _LONG_CALL_S:
        again = _time_block(call, 1, device)
        if again > _LONG_CALL_S:
            return again  # Letting cuDNN time its kernels on such a layer could take minutes.
    if device.type != "cuda":
        return quick_seconds(call, device)
    placeholder, repeats = [torch.empty(0, device=device)], 1

    def run(_: torch.Tensor) -> list[torch.Tensor]:
        for _repeat in range(repeats):
            call()
        return []

    rewrites = [cudnn_benchmark] if cudnn_benchmark.applies(placeholder) else []
    warm = apply_call_rewrites(run, rewrites, placeholder)
    warm(*placeholder)
    if _time_block(lambda: warm(*placeholder), 1, device) < _SHORT_CALL_S:
        repeats = _CALLS_PER_GRAPH
    replay = cuda_graph(warm, placeholder)
    return quick_seconds(lambda: replay(*placeholder), device) / repeats


def race(original: Call, tuned: Call, device: torch.device) -> RaceResult:
    """Times both calls in turns, so that a drifting clock or a busy neighbour slows both alike."""
    calls = [original, tuned]
    once = [min(_time_block(call, 1, device) for _ in range(2)) for call in calls]
    times: list[list[float]] = [[], []]
    for turn in range(5 if sum(once) > _LONG_CALL_S else 11):
        for side in (1, 0) if turn % 2 else (0, 1):
            times[side].append(_time_block(calls[side], ceil(_RACE_BLOCK_S / once[side]), device))
    return RaceResult(median(times[0]), median(times[1]), sum(map(_relative_iqr, times)))


def _relative_iqr(times: Sequence[float]) -> float:
    lower, middle, upper = quantiles(times, method="inclusive")
    return (upper - lower) / middle


def _time_block(call: Call, calls: int, device: torch.device) -> float:
    """Returns the mean time of this many calls in a row."""

    def block() -> None:
        for _ in range(calls):
            call()

    return time_single_call(block, device).total_s / calls
