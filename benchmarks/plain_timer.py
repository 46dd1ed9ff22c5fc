"""The throw-away script that accuracy.py holds fuseprof against. It uses nothing of fuseprof.

Usage: python plain_timer.py eager|script '[{"channels": 8, ...}, ...]'. Prints medians in µs.
"""

import json
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

from profiler.torch_compat import jit_script


def median_us(variant: str, case: dict[str, Any]) -> float:
    """Times one chain of depth 10, after 20 warm-up calls."""

    def chain(x: torch.Tensor, weight: torch.Tensor, padding: int, depth: int) -> torch.Tensor:
        for _ in range(depth):
            x = F.conv2d(x, weight, padding=padding).add_(x).relu_()
        return x

    channels, kernel, size = case["channels"], case["kernel"], case["size"]
    layout = torch.channels_last if case["layout"] == "channels_last" else torch.contiguous_format
    x = torch.rand(16, channels, size, size, device="cuda").to(memory_format=layout)
    weight = torch.randn(channels, channels, kernel, kernel, device="cuda") / 200
    args = (x, weight.to(memory_format=layout), kernel // 2, 10)
    fn = jit_script(chain) if variant == "script" else chain
    with torch.no_grad():
        for _ in range(20):
            fn(*args)
        timer = Timer("fn(*args)", globals={"fn": fn, "args": args})
        return timer.blocked_autorange(min_run_time=1).median * 1e6


if __name__ == "__main__":
    print(json.dumps([median_us(sys.argv[1], case) for case in json.loads(sys.argv[2])]))
