"""A residual chain: convolve with one shared weight, add the input, apply relu."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F

from profiler import Scenario, Variant, Workload


@dataclass
class Params:
    """The input is square, and the chain has `depth` layers."""

    batch: int = 16
    size: int = 244
    kernel: int = 3
    channels: int = 8
    depth: int = 10
    dtype: Literal["float32", "float16", "bfloat16", "float64"] = "float32"
    layout: Literal["contiguous", "channels_last"] = "contiguous"

    def __post_init__(self) -> None:
        for name in ("batch", "size", "kernel", "channels", "depth"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.kernel % 2 == 0:
            raise ValueError(
                f"kernel must be odd, as an even one changes the size that the add needs; "
                f"try {self.kernel + 1}"
            )


class Chain(torch.nn.Module):
    """The chain with its add and relu in place."""

    def __init__(self, weight: torch.Tensor, depth: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.padding = weight.size(-1) // 2
        self.depth = depth

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Applies every layer."""
        for _ in range(self.depth):
            x = F.conv2d(x, self.weight, padding=self.padding).add_(x).relu_()
        return x


class OutOfPlace(Chain):
    """The chain written out of place, which TorchScript's fuser accepts."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Applies every layer."""
        for _ in range(self.depth):
            x = torch.relu(F.conv2d(x, self.weight, padding=self.padding) + x)
        return x


class CudnnFused(Chain):
    """The chain with each layer as one call of cuDNN's fused op."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Applies every layer."""
        ones, padding = [1, 1], [self.padding, self.padding]
        for _ in range(self.depth):
            x = torch.cudnn_convolution_add_relu(x, self.weight, x, 1, None, ones, padding, ones, 1)
        return x


def build(p: Params, device: torch.device, chain: type[Chain] = Chain) -> Workload:
    """Makes one of the chains, with a random input and weight."""
    x = torch.rand(p.batch, p.channels, p.size, p.size, device=device)
    weight = torch.randn(p.channels, p.channels, p.kernel, p.kernel, device=device)
    # At any depth, the layers together change the input by a large fraction of itself: little
    # enough to stay finite and mostly non-zero, and enough for a wrong convolution to show.
    weight *= 0.5 / (p.depth * math.sqrt(weight[0].numel()))
    layout = torch.channels_last if p.layout == "channels_last" else torch.contiguous_format
    x, weight = (t.to(getattr(torch, p.dtype), memory_format=layout) for t in (x, weight))
    return Workload(chain(weight, p.depth), (x,))


scenario = Scenario(
    params=Params,
    build=build,
    cpu_defaults={"batch": 4, "size": 100},
    variants={
        "script_functional": Variant(run_as="script", build=partial(build, chain=OutOfPlace)),
        "cudnn_fused": Variant(build=partial(build, chain=CudnnFused), needs_cuda=True),
    },
    grid={
        "batch": [16],
        "size": [100, 244, 512],
        "kernel": [3, 5, 7, 9, 11],
        "channels": [3, 7, 8],
        "depth": [100],
        "layout": ["channels_last", "contiguous"],
    },
    sweep_variants=["script"],
)
