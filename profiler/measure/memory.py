"""Peak tensor memory of a call, and a guard against a case that would exhaust the machine's."""

import gc
import re
import resource
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch

from profiler.workload.passes import Call

Pool = tuple[int, ...]


def graph_pools(device: torch.device) -> Counter[Pool]:
    """The bytes of each. A CUDA graph allocates nothing as it replays: it holds a pool."""
    pools = Counter[Pool]()
    for segment in torch.cuda.memory_snapshot() if device.type == "cuda" else ():
        if segment["device"] == device.index and any(segment["segment_pool_id"]):
            pools[tuple(segment["segment_pool_id"])] += segment["total_size"]
    return pools


def gpu_peak(device: torch.device, older: Collection[Pool]) -> int:
    """The most that was allocated since the statistics were reset, and the newer graphs' pools."""
    peak, pools = torch.cuda.max_memory_allocated(device), graph_pools(device)
    if pools.keys() - older:  # a discarded graph's pool stays until the cache is emptied
        gc.collect()
        torch.cuda.empty_cache()
        pools = graph_pools(device)
    return int(peak + sum(size for pool, size in pools.items() if pool not in older))


def cpu_rise(call: Call) -> int:
    """A profile of its own, since recording allocations would inflate the op times."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(accumulate(changes, initial=0)))


def guard_host_memory(device: torch.device) -> None:
    """On Linux, make a case that is too large fail cleanly, or die before anything else does."""
    with suppress(OSError, ValueError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if device.type == "cpu":  # CUDA maps far more address space than it uses
        with suppress(OSError, ValueError):
            facts = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
            kilobytes = re.findall(r"(?:MemAvailable|VmData):\s+(\d+)", facts)
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if len(kilobytes) == 2 and soft == resource.RLIM_INFINITY:
                resource.setrlimit(resource.RLIMIT_DATA, (1024 * sum(map(int, kilobytes)), hard))
