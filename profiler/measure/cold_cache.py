"""Times calls that start with none of their data in the cache."""

from functools import cache
from pathlib import Path
from time import perf_counter

import torch

from profiler.workload.passes import Call

_TYPICAL_CPU_CACHE_BYTES = 64 << 20


def flush_cache(device: torch.device) -> None:
    """Evicts everything from the cache by reading a large buffer.

    Writing to the buffer would leave dirty lines, and the next call would pay to write them back.
    """
    _flush_buffer(device).sum()


def time_cold_call(call: Call, device: torch.device) -> float:
    """Flushes the cache, and returns the seconds that one call then takes."""
    if device.type == "cpu":
        flush_cache(device)
        return _host_seconds(call)
    # As between warm calls, host and GPU work overlap, and the slower of the two sets the time.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush_cache(device)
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
def _flush_buffer(device: torch.device) -> torch.Tensor:
    """The buffer is several times the last cache level, which does not evict strictly by age."""
    if device.type == "cuda":
        size = 4 * torch.cuda.get_device_properties(device).L2_cache_size
    else:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        levels = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
        size = 2 * max(levels, default=_TYPICAL_CPU_CACHE_BYTES)
    return torch.ones(size // 4, dtype=torch.float32, device=device)
