"""Peak tensor memory of a call, and a guard against a case that would exhaust the machine's."""

import re
import resource
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch

from profiler.workload.passes import Call


def gpu_peak(device: torch.device) -> int:
    """The most that was allocated since the statistics were reset."""
    # A CUDA graph allocates nothing as it replays: it holds a pool of its own.
    pools = sum(
        segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and any(segment["segment_pool_id"])
    )
    return int(torch.cuda.max_memory_allocated(device) + pools)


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
