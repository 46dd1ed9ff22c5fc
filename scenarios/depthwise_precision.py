"""A large 3×3 depthwise convolution in float16 and bfloat16, as a module and as a function."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from profiler import Scenario, Workload

torch.backends.cudnn.benchmark = True


@dataclass
class Params:
    """`call` chooses between nn.Conv2d and F.conv2d."""

    batch: int = 16
    channels: int = 64
    size: int = 1024
    dtype: Literal["float16", "bfloat16", "float32"] = "float16"
    call: Literal["module", "function"] = "module"
    stride: int = 1
    bias: bool = False
    layout: Literal["contiguous", "channels_last"] = "contiguous"

    def __post_init__(self) -> None:
        for name, least in (("batch", 1), ("channels", 1), ("size", 3), ("stride", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}")


def function(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, stride: int
) -> torch.Tensor:
    """Computes the layer with F.conv2d."""
    return F.conv2d(x, weight, bias, stride, groups=weight.size(0))


def build(p: Params, device: torch.device) -> Workload:
    """Makes the layer and its input, in the chosen dtype and layout."""
    layout = torch.channels_last if p.layout == "channels_last" else torch.contiguous_format
    dtype = getattr(torch, p.dtype)
    layer = torch.nn.Conv2d(p.channels, p.channels, 3, p.stride, groups=p.channels, bias=p.bias)
    layer.to(device, dtype, memory_format=layout)  # type: ignore[call-overload]
    shape = (p.batch, p.channels, p.size, p.size)
    x = torch.empty(shape, device=device, dtype=dtype, memory_format=layout).normal_()
    if p.call == "module":
        return Workload(layer, (x,))
    return Workload(function, (x, layer.weight, layer.bias, p.stride))


EQUAL_WORK = {"dtype": ["float16", "bfloat16"], "call": ["module", "function"]}
# What Conv2d(64, 64, 3, 3, groups=64) means: its fourth argument is the stride.
SLIP = EQUAL_WORK | {"call": "module", "stride": 3, "bias": True}

scenario = Scenario(
    params=Params,
    build=build,
    cpu_defaults={"batch": 2, "size": 128},
    default_grid=[EQUAL_WORK, SLIP],
    default_variants=["eager"],
    grid=EQUAL_WORK
    | {"stride": [1, 3], "bias": [False, True], "layout": ["contiguous", "channels_last"]},
)
