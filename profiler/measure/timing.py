"""Warm-up and timing, each of which goes on until it has settled."""

import math
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.utils.benchmark import Measurement, Timer
from torch.utils.benchmark.utils.common import TaskSpec

from profiler.measure.cache import time_cold
from profiler.measure.environment import synchronise
from profiler.workload.passes import Call

STEADY = 0.01  # the median is steady once it is known to this, with 95% confidence
LEAST_SAMPLES = 5  # for a spread

_GAIN = 0.95  # a call under this share of the best so far means that warm-up is still paying
_CALM_CALLS = 2
_MOST_JIT_CALLS = 50
_AGREEING_SAMPLES, _SECONDS_FOR_A_SPREAD = 3, 0.4
_SHORTEST_BLOCK = 0.005


@dataclass(frozen=True)
class Pace:
    """How much time a case gets, in seconds."""

    calm: float = 0.1  # warm-up ends after this long with no gain
    block: float = 0.04  # a longer one dilutes its synchronisation more, but gives fewer samples
    least: float = 0.5
    most: float = 3.0
    brief: bool = False  # settled warm-up calls are samples, and three that agree will do


SWEEP_PACE = Pace(calm=0.01, block=0.05, least=0.04, most=0.08, brief=True)


@dataclass(frozen=True)
class Warmup:
    first_call: float  # seconds
    specialising: float | None  # the later calls in which TorchScript optimised and compiled
    calls: int
    settled: list[float]  # the last call that gained, and those after it
    host: float  # until a settled call returned, with its kernels still queued
    specialised: bool


@dataclass(frozen=True)
class Timing:
    median: float  # seconds
    iqr: float | None
    samples: int
    uncertainty: float | None  # of the median, as a share of it

    @property
    def steady(self) -> bool:
        return self.uncertainty is not None and self.uncertainty <= STEADY


def warm_up(call: Call, device: torch.device, pace: Pace) -> Warmup:
    """Call until TorchScript has left its profiling graph and calls have stopped getting faster."""
    first_call, calls, specialising = time_one(call, device)[0], 1, 0.0
    while (profiling := _jit_is_profiling()) and calls < _MOST_JIT_CALLS:
        specialising += time_one(call, device)[0]
        calls += 1
    best, spent, calm_time = math.inf, 0.0, 0.0
    settled: list[tuple[float, float]] = []
    # Past the budget, one call that gains nothing is enough.
    while len(settled) < 2 or (
        spent < pace.most and (len(settled) <= _CALM_CALLS or calm_time < pace.calm)
    ):
        seconds, host = time_one(call, device)
        settled, calm_time = ([], 0.0) if seconds < _GAIN * best else (settled, calm_time + seconds)
        settled.append((seconds, host))
        best, spent, calls = min(best, seconds), spent + seconds, calls + 1
    totals, hosts = zip(*settled, strict=True)
    return Warmup(first_call, specialising or None, calls, [*totals], median(hosts), not profiling)


def time_calls(call: Call, device: torch.device, warmup: Warmup, pace: Pace, cold: bool) -> Timing:
    """Sample blocks of calls until the median is steady or the time has gone."""

    def clock() -> float:  # Timer's own waits only for the current card
        synchronise(device)
        return perf_counter()

    timer = Timer("call()", globals={"call": call}, timer=clock)
    number = 1 if cold else math.ceil(_block_seconds(warmup, pace) / min(warmup.settled))
    blocks = [*warmup.settled] if pace.brief and number == 1 and not cold else []
    if cold:
        time_cold(call, device)  # the first flush allocates and loads its kernel
    start, judged = perf_counter() - sum(blocks), 0
    while True:
        spent = perf_counter() - start
        if len(blocks) > 1.05 * judged:  # cold samples come by the thousand
            timing, judged = _summary(number, blocks, pace), len(blocks)
            if _enough(timing, spent, pace):
                return timing
        # Timer's public methods warm up again before each sample, which triples a slow case's cost.
        blocks.append(time_cold(call, device) if cold else timer._timeit(number))


def doubts(warmup: Warmup, timing: Timing) -> list[str]:
    """Why this median deserves less trust, each with what to do about it."""
    found = []
    if not warmup.specialised:
        found.append(
            "TorchScript was still profiling after warm-up. Keep shapes fixed across calls."
        )
    if timing.uncertainty is None:
        found.append(f"Too few samples ({timing.samples}) to know the spread. Raise --max-time.")
    elif not timing.steady:
        found.append(
            f"Timing stayed noisy: the median is known to ±{timing.uncertainty:.1%}. "
            "Raise --max-time, or use a quieter machine."
        )
    return found


def _block_seconds(warmup: Warmup, pace: Pace) -> float:
    if not pace.brief:
        return min(pace.block, pace.most / (2 * LEAST_SAMPLES))
    # A block starts with the GPU idle, for at most one call's host time. Where the host is the
    # limit, it is idle anyway.
    gpu_is_the_limit = median(warmup.settled) > 1.1 * warmup.host
    return min(max(100 * warmup.host * gpu_is_the_limit, _SHORTEST_BLOCK), pace.block)


def _enough(timing: Timing, spent: float, pace: Pace) -> bool:
    if pace.brief and timing.iqr is None:
        return timing.steady and spent >= max(pace.most, _SECONDS_FOR_A_SPREAD)
    return spent >= (min(pace.least, pace.most) if timing.steady else pace.most)


def _summary(number: int, blocks: list[float], pace: Pace) -> Timing:
    measurement = Measurement(number, blocks, TaskSpec("call()", ""))
    middle, samples = measurement.median, len(blocks)
    if samples < LEAST_SAMPLES:
        ranged = pace.brief and samples >= _AGREEING_SAMPLES
        return Timing(middle, None, samples, max(blocks) / min(blocks) - 1 if ranged else None)
    # The notch of a box plot: about a 95% confidence interval of the median.
    uncertainty = 1.57 * measurement.iqr / math.sqrt(samples) / middle
    return Timing(middle, measurement.iqr, samples, uncertainty)


def time_one(call: Call, device: torch.device) -> tuple[float, float]:
    """The seconds until its work was done, and until it returned."""
    synchronise(device)
    start = perf_counter()
    call()
    returned = perf_counter()
    synchronise(device)
    return perf_counter() - start, returned - start


def _jit_is_profiling() -> bool:
    graph: Any = torch.jit.last_executed_optimized_graph()
    return graph is not None and bool(graph.findAllNodes("prim::profile"))
