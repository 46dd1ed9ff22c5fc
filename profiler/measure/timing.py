"""Warms a call up until its speed has settled, and times it until its median is steady."""

import math
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch.utils.benchmark import Timer

from profiler.measure.cold_cache import time_cold_call
from profiler.measure.environment import synchronise
from profiler.torch_compat import last_jit_graph, measurement_of, time_block
from profiler.workload.passes import Call

STEADY_UNCERTAINTY = 0.01  # A median is steady once its 95% confidence interval is this narrow.
MIN_SAMPLES = 5  # Fewer samples give no usable interquartile range.

_IMPROVEMENT = 0.95  # Warm-up is still paying while a call takes less than this share of the best.
_WARMUP_PATIENCE_CALLS = 2
_MAX_JIT_CALLS = 50
# In a sweep, a slow case may stop at this many samples if they agree and have taken this long.
_MIN_SWEEP_SAMPLES, _MIN_SWEEP_TIME_S = 3, 0.4
_MIN_BLOCK_S = 0.005


@dataclass(frozen=True)
class TimingLimits:
    """How much time one case gets."""

    warmup_patience_s: float = 0.1  # Warm-up ends after this long with no improvement.
    block_s: float = 0.04  # Longer blocks dilute the synchronisation, but give fewer samples.
    min_time_s: float = 0.5
    max_time_s: float = 3.0
    sweep: bool = False  # Settled warm-up calls count as samples, and fewer samples will do.


SWEEP_LIMITS = TimingLimits(
    warmup_patience_s=0.01, block_s=0.05, min_time_s=0.04, max_time_s=0.08, sweep=True
)


class CallTime(NamedTuple):
    """The time of a single call."""

    total_s: float  # This lasts until the device has finished the call's work.
    host_s: float  # This lasts until the call returns, with its kernels still queued.


@dataclass(frozen=True)
class Warmup:
    """What happened during warm-up."""

    first_call_s: float
    jit_calls_s: float | None  # The later calls in which TorchScript optimised and compiled.
    calls: int
    settled_times_s: list[float]  # The last call that improved, and the calls after it.
    host_s: float
    jit_finished: bool


@dataclass(frozen=True)
class Timing:
    """The statistics of one case's samples."""

    median_s: float
    iqr_s: float | None
    samples: int
    uncertainty: float | None  # Half the median's confidence interval, as a share of the median.

    @property
    def steady(self) -> bool:
        """Whether the median is known well enough to stop sampling."""
        return self.uncertainty is not None and self.uncertainty <= STEADY_UNCERTAINTY


def time_single_call(call: Call, device: torch.device) -> CallTime:
    """Times one call that starts with the device idle."""
    synchronise(device)
    start = perf_counter()
    call()
    returned = perf_counter()
    synchronise(device)
    return CallTime(perf_counter() - start, returned - start)


def warm_up(call: Call, device: torch.device, limits: TimingLimits) -> Warmup:
    """Calls until TorchScript has finished optimising, and calls have stopped getting faster."""
    earlier_graph = last_jit_graph()  # This stays the last one if the call runs no TorchScript.
    first_call_s, calls, jit_calls_s = time_single_call(call, device).total_s, 1, 0.0
    while (jit_profiling := _jit_is_profiling(earlier_graph)) and calls < _MAX_JIT_CALLS:
        jit_calls_s += time_single_call(call, device).total_s
        calls += 1
    best_s, elapsed_s, since_improvement_s = math.inf, 0.0, 0.0
    settled: list[CallTime] = []
    while True:
        time = time_single_call(call, device)
        if time.total_s < _IMPROVEMENT * best_s:
            settled, since_improvement_s = [time], 0.0
        else:
            settled.append(time)
            since_improvement_s += time.total_s
        best_s, elapsed_s, calls = min(best_s, time.total_s), elapsed_s + time.total_s, calls + 1
        out_of_patience = (
            len(settled) > _WARMUP_PATIENCE_CALLS
            and since_improvement_s >= limits.warmup_patience_s
        )
        # Once the time has run out, one call that does not improve is enough.
        if out_of_patience or (len(settled) > 1 and elapsed_s >= limits.max_time_s):
            break
    return Warmup(
        first_call_s=first_call_s,
        jit_calls_s=jit_calls_s or None,
        calls=calls,
        settled_times_s=[time.total_s for time in settled],
        host_s=median(time.host_s for time in settled),
        jit_finished=not jit_profiling,
    )


def time_calls(
    call: Call, device: torch.device, warmup: Warmup, limits: TimingLimits, cold: bool
) -> Timing:
    """Times blocks of calls until the median is steady or the time has run out."""

    def clock() -> float:
        synchronise(device)  # Timer's own clock waits only for the current card.
        return perf_counter()

    timer = Timer("call()", globals={"call": call}, timer=clock)
    blocks: list[float] = []
    if cold:
        block_calls = 1
        time_cold_call(call, device)  # The first flush allocates its buffer and loads its kernel.
    else:
        block_calls = math.ceil(_block_seconds(warmup, limits) / min(warmup.settled_times_s))
        if limits.sweep and block_calls == 1:
            blocks += warmup.settled_times_s
    start, summarised = perf_counter() - sum(blocks), 0
    while True:
        elapsed_s = perf_counter() - start
        # A cold case can have thousands of samples, so the statistics are not redone for each.
        if len(blocks) > 1.05 * summarised:
            timing, summarised = _summarise(block_calls, blocks, limits), len(blocks)
            if _can_stop(timing, elapsed_s, limits):
                return timing
        blocks.append(time_cold_call(call, device) if cold else time_block(timer, block_calls))


def timing_warnings(warmup: Warmup, timing: Timing) -> list[str]:
    """Lists the reasons to trust this median less, each with what to do about it."""
    warnings = []
    if not warmup.jit_finished:
        warnings.append(
            "TorchScript was still profiling after warm-up. Keep shapes fixed across calls."
        )
    if timing.uncertainty is None:
        warnings.append(f"Too few samples ({timing.samples}) to know the spread. Raise --max-time.")
    elif not timing.steady:
        warnings.append(
            f"Timing stayed noisy: the median is known to ±{timing.uncertainty:.1%}. "
            "Raise --max-time, or use a quieter machine."
        )
    return warnings


def _block_seconds(warmup: Warmup, limits: TimingLimits) -> float:
    if not limits.sweep:
        return min(limits.block_s, limits.max_time_s / (2 * MIN_SAMPLES))
    # The GPU idles at the start of each block, for at most one call's host time. A block of 100
    # times that keeps the error under 1%. If the host is the limit, the GPU idles in any case.
    gpu_bound = median(warmup.settled_times_s) > 1.1 * warmup.host_s
    wanted_s = 100 * warmup.host_s if gpu_bound else 0
    return min(max(wanted_s, _MIN_BLOCK_S), limits.block_s)


def _can_stop(timing: Timing, elapsed_s: float, limits: TimingLimits) -> bool:
    if limits.sweep and timing.iqr_s is None:
        return timing.steady and elapsed_s >= max(limits.max_time_s, _MIN_SWEEP_TIME_S)
    if timing.steady:
        return elapsed_s >= min(limits.min_time_s, limits.max_time_s)
    return elapsed_s >= limits.max_time_s


def _summarise(block_calls: int, blocks: list[float], limits: TimingLimits) -> Timing:
    measurement, samples = measurement_of(block_calls, blocks), len(blocks)
    if samples >= MIN_SAMPLES:
        # This is the notch of a box plot, which is about a 95% confidence interval of the median.
        uncertainty = 1.57 * measurement.iqr / math.sqrt(samples) / measurement.median
        return Timing(measurement.median, measurement.iqr, samples, uncertainty)
    if limits.sweep and samples >= _MIN_SWEEP_SAMPLES:
        return Timing(measurement.median, None, samples, max(blocks) / min(blocks) - 1)
    return Timing(measurement.median, None, samples, None)


def _jit_is_profiling(earlier_graph: object) -> bool:
    graph = last_jit_graph()
    return graph not in (None, earlier_graph) and bool(graph.findAllNodes("prim::profile"))
