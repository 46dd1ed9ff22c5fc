"""Calls that start with nothing of theirs in the cache."""

from functools import cache
from pathlib import Path
from time import perf_counter

import torch

from profiler.workload.passes import Call

_USUAL_CPU_CACHE = 64 << 20


def flush(device: torch.device) -> None:
    """It reads, since writing would leave dirty lines whose write-back the next call pays for."""
    _filler(device).sum()


def time_cold(call: Call, device: torch.device) -> float:
    """The seconds of one call after a flush, which is not counted."""
    if device.type == "cpu":
        flush(device)
        return _host_seconds(call)
    # As between warm calls, host and GPU work overlap, and the slower of the two sets the time.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush(device)
    start.record()
    host = _host_seconds(call)
    end.record()
    torch.cuda.synchronize(device)
    return max(host, float(start.elapsed_time(end)) / 1e3)


def _host_seconds(call: Call) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


@cache
def _filler(device: torch.device) -> torch.Tensor:
    """Several times the last level of cache, which does not evict strictly by age."""
    if device.type == "cuda":
        size = 4 * torch.cuda.get_device_properties(device).L2_cache_size
    else:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        levels = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
        size = 2 * max(levels, default=_USUAL_CPU_CACHE)
    return torch.ones(size // 4, dtype=torch.float32, device=device)
