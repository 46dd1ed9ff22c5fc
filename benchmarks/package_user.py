"""Runs a package as docs/packages.md says, in a process that cannot import fuseprof."""

import json
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

_CALLS = 10


def gpu_time_us(call: Callable[[], object]) -> float:
    """Returns the time of one call's kernels and copies."""
    for _ in range(_CALLS):
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    return float(sum(it.self_device_time_total for it in trace.key_averages()) / _CALLS)


if __name__ == "__main__":
    modules: dict[str, Any] = sys.modules
    modules["profiler"] = None  # Importing it now raises.
    x, expected = torch.load(sys.argv[2])
    start = perf_counter()
    model: Any = torch._C._aoti.AOTIModelPackageLoader(sys.argv[1], "model", False, 1, -1)
    [y] = model.run([x])
    torch.cuda.synchronize()
    first_s = perf_counter() - start
    error = float((y.double() - expected).norm() / expected.double().norm())
    gpu_us = gpu_time_us(lambda: model.run([x]))
    print(json.dumps({"first_s": first_s, "error": error, "gpu_us": gpu_us}))
