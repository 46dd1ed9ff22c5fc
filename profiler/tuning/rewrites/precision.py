"""Lower precision is not exact, so it is tried only under `--allow`."""

from dataclasses import replace

import torch
from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform
from profiler.tuning.rewrite import (
    Steps,
    layer_rewrite,
    require,
)


def _cast_down(x: Tensor, original: torch.dtype, lower: torch.dtype) -> Tensor:
    return x.to(lower)


def _cast_back(x: Tensor, original: torch.dtype, lower: torch.dtype) -> Tensor:
    return x.to(original)


def _lower_precision_first(layer: Layer, allowed_dtype: str | None) -> Steps:
    return ((lower_precision, allowed_dtype),) if allowed_dtype else ()


@layer_rewrite(prefix=_lower_precision_first, copies_input=True)
def lower_precision(layer: Layer, name: str) -> Layer:
    """Stores the weight, the input and the output in a 16-bit dtype."""
    original, lower = layer.weight.dtype, getattr(torch, name)
    require(
        original.itemsize > lower.itemsize and not layer.norm, "a wider type, and no batch norm"
    )
    cast = TensorTransform(_cast_down, _cast_back, (original, lower))
    return replace(
        layer,
        weight=layer.weight.to(lower),
        bias=None if layer.bias is None else layer.bias.to(lower),
        input_transforms=(*layer.input_transforms, cast),
        output_transforms=(*layer.output_transforms, cast),
    )
