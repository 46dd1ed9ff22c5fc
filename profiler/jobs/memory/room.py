"""Says how much memory this process may still take."""

import re
import resource
from contextlib import suppress
from math import inf
from pathlib import Path

import torch


def free_bytes(device: torch.device) -> float:
    """Returns how much more this process may allocate. That is infinite where it is unknown."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        usable = min(free + torch.cuda.memory_reserved(device), allowed)
        return max(usable - torch.cuda.memory_allocated(device), 0)
    limits = [inf]
    with suppress(OSError, KeyError):
        sizes = host_bytes()
        limits.append(sizes["MemAvailable"])
        for kind, used in [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - sizes[used])
        with suppress(ValueError):  # A container with no limit has "max" there.
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - sizes["VmRSS"])
    return max(min(limits), 0)


def host_bytes() -> dict[str, int]:
    """Returns Linux's figures for the host's memory and this process's, by their own names."""
    text = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
