"""The two sweeps as their original scripts time them. It uses nothing of fuseprof.

Usage: python original_methods.py conv_add_relu|depthwise '[{"batch": 16, ...}, ...]'.
It prints, for each set of parameters, a list of times in µs.
"""

import json
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

from profiler.torch_compat import jit_script


def chain(x: torch.Tensor, weight: torch.Tensor, padding: int) -> torch.Tensor:
    """Applies 100 layers of conv, add and relu."""
    for _ in range(100):
        x = F.conv2d(x, weight, padding=padding).add_(x).relu_()
    return x


def conv_add_relu(p: dict[str, Any]) -> list[float]:
    """20 warm-up calls, then the median of blocked_autorange()."""
    channels, kernel, size = p["channels"], p["kernel"], p["size"]
    layout = torch.channels_last if p["layout"] == "channels_last" else torch.contiguous_format
    x = torch.rand(p["batch"], channels, size, size, device="cuda").to(memory_format=layout)
    weight = torch.rand(channels, channels, kernel, kernel, device="cuda").to(memory_format=layout)
    fn, args = jit_script(chain), (x, weight, kernel // 2)
    for _ in range(20):
        fn(*args)
    return [Timer("fn(*args)", globals={"fn": fn, "args": args}).blocked_autorange().median * 1e6]


def depthwise(p: dict[str, Any]) -> list[float]:
    """Forward, then forward and backward: each the mean of 1,000 calls after 50."""
    torch.backends.cudnn.benchmark = True
    c, kernel = p["channels"], p["kernel"]
    layer = torch.nn.Conv2d(c, c, kernel, p["stride"], kernel // 2, groups=c, bias=False)
    layer.cuda().half()
    x = torch.randn(p["batch"], c, p["size"], p["size"], device="cuda", dtype=torch.half)
    upstream = torch.randn_like(layer(x.requires_grad_()))

    def step() -> None:
        x.grad = layer.weight.grad = None
        layer(x).backward(upstream)

    return [_mean_us(lambda: layer(x)), _mean_us(step)]


def _mean_us(call: Callable[[], object]) -> float:
    for calls in (50, 1000):
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(calls):
            call()
    torch.cuda.synchronize()
    return (perf_counter() - start) / calls * 1e6


if __name__ == "__main__":
    method = {"conv_add_relu": conv_add_relu, "depthwise": depthwise}[sys.argv[1]]
    print(json.dumps([method(params) for params in json.loads(sys.argv[2])]))
