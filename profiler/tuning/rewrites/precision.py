"""Lower precision: not exact, so it is tried only under `--allow`."""

from dataclasses import replace

import torch
from torch import Tensor

from profiler.tuning.runtime.layer import Form, Layer, require


def cast_down(x: Tensor, own: torch.dtype, lower: torch.dtype) -> Tensor:
    return x.to(lower)


def cast_back(x: Tensor, own: torch.dtype, lower: torch.dtype) -> Tensor:
    return x.to(own)


def lower_precision(layer: Layer, name: str) -> Layer:
    """Hold the weight, the input and the output in a 16-bit type."""
    own, lower = layer.weight.dtype, getattr(torch, name)
    require(own.itemsize > lower.itemsize and not layer.norm, "a wider type, and no batch norm")
    form = Form(cast_down, cast_back, (own, lower))
    return replace(
        layer,
        weight=layer.weight.to(lower),
        bias=None if layer.bias is None else layer.bias.to(lower),
        takes=(*layer.takes, form),
        gives=(*layer.gives, form),
    )
