"""A depthwise Conv2d in training, with cudnn.benchmark on."""

from dataclasses import dataclass
from typing import Literal

import torch

from profiler import Scenario, Skip, Workload

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.deterministic = False

MOST_ELEMENTS_ON_CPU = 1 << 25


@dataclass
class Params:
    """The input is square, and the padding keeps its size at stride 1."""

    batch: int = 32
    channels: int = 256
    size: int = 28
    stride: int = 1
    kernel: int = 3
    dtype: Literal["float16", "bfloat16", "float32"] = "float16"
    pass_: Literal["forward", "backward", "forward_backward"] = "forward"

    def __post_init__(self) -> None:
        for name in ("batch", "channels", "size", "stride", "kernel"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")


def build(p: Params, device: torch.device) -> Workload:
    """Makes the layer, and an input that needs a gradient."""
    if device.type == "cpu" and p.batch * p.channels * p.size**2 > MOST_ELEMENTS_ON_CPU:
        raise Skip(f"an input of over {MOST_ELEMENTS_ON_CPU:,} elements is left to a GPU")
    c, dtype = p.channels, getattr(torch, p.dtype)
    layer = torch.nn.Conv2d(c, c, p.kernel, p.stride, p.kernel // 2, groups=c, bias=False)
    x = torch.randn(p.batch, c, p.size, p.size, device=device, dtype=dtype, requires_grad=True)
    return Workload(layer.to(device, dtype), (x,), pass_=p.pass_)


GRID = {
    "batch": [1, 8, 16, 32, 64],
    "channels": [32, 64, 128, 256, 512, 1024],
    "size": [112, 56, 28, 14, 7],
    "stride": [1, 2],
    "kernel": [1, 3],
    "pass": ["forward", "forward_backward"],
}

scenario = Scenario(
    params=Params,
    build=build,
    cpu_defaults={"batch": 8, "channels": 32, "dtype": "float32"},
    default_grid={"pass": ["forward", "backward", "forward_backward"]},
    default_variants=["eager"],
    # Batch 128 goes with everything but 1024 channels at size 112.
    grid=[
        GRID,
        GRID | {"batch": 128, "channels": [32, 64, 128, 256, 512]},
        GRID | {"batch": 128, "channels": 1024, "size": [56, 28, 14, 7]},
    ],
)
