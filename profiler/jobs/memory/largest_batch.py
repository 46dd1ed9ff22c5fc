"""Estimates the largest batch of a model that fits in memory."""

import gc
from collections.abc import Callable
from functools import partial
from math import inf

import torch

from profiler.jobs.memory.room import free_bytes
from profiler.measure.collectors.memory import PeakMemory
from profiler.measure.environment import synchronise
from profiler.workload.building import is_out_of_memory
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

Build = Callable[[int], Workload]

_CLOSE_ENOUGH = 1.04
_OWN_CONTEXT_BYTES = 2 * 10**9  # CUDA and its libraries take up to this much in one process.
_ROOM_FOR_TRIALS = 32  # A host needs room for this many samples' share of the failed allocation.
_MARGIN = 0.95  # What fits once may not fit beside an earlier result, or in another process.


def largest_batch(
    build: Build, too_large: int, asked_bytes: int, device: torch.device
) -> int | None:
    """Returns the estimate, which is 0 if one sample is too much, or None if there is none.

    `asked_bytes` is the allocation that failed at the batch `too_large`. A GPU is tried by
    bisection. A host is not, since the system kills what fills its memory.
    """
    gc.collect()
    trials_bytes = _ROOM_FOR_TRIALS * asked_bytes / too_large
    try:
        if device.type == "cuda" and _may_fill(device):
            fits: Callable[[int], bool] = partial(_runs, build, device)
        elif device.type == "cpu" and trials_bytes < free_bytes(device) < inf:
            fits = _predictor(build, device)
        else:
            return None
        if not fits(1):
            return 0
        low, high = 1, too_large
        while high > max(low + 1, _CLOSE_ENOUGH * low):
            middle = max(round((low * high) ** 0.5), low + 1)
            low, high = (middle, high) if fits(middle) else (low, middle)
    except Exception as error:  # Other batches need not suit the model at all.
        if isinstance(error, torch.AcceleratorError):
            raise
        return None
    return max(round(_MARGIN * low), 1)


def _may_fill(device: torch.device) -> bool:
    """Filling a card could make another process on it run out of memory."""
    free, total = torch.cuda.mem_get_info(device)
    is_alone = total - free - torch.cuda.memory_reserved(device) < _OWN_CONTEXT_BYTES
    return is_alone or 2 * total * torch.cuda.get_per_process_memory_fraction(device) < free


def _runs(build: Build, device: torch.device, batch: int) -> bool:
    gc.collect()
    torch.cuda.empty_cache()
    try:
        workload = build(batch)
        with torch.set_grad_enabled(workload.pass_ is not None):
            call = call_of(workload.fn, workload)
            call()
            call()
        synchronise(device)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _predictor(build: Build, device: torch.device) -> Callable[[int], bool]:
    """Continues the line through the peaks of two small batches."""

    def peak_bytes(batch: int) -> int:
        workload = build(batch)
        with torch.set_grad_enabled(workload.pass_ is not None):
            return PeakMemory(workload, device).read_bytes(call_of(workload.fn, workload)) or 0

    room, two = free_bytes(device), peak_bytes(2)
    each = peak_bytes(3) - two
    return lambda batch: two + (batch - 2) * each <= room
