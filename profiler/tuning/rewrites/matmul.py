"""A matrix product is exact for one group, if the convolution is not transposed or dilated.

It pays where windows do not overlap, as in 1×1 and patch layers, since no input is copied twice.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.torch_compat import convolutions_allow_tf32, matmuls_allow_tf32
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Candidate,
    Priority,
    layer_rewrite,
    require,
)
from profiler.tuning.rewrites.layout import channels_last


def _multiply_windows(
    kernel: torch.Size, layer: Layer, x: Tensor, residual: Tensor | None
) -> Tensor:
    if any(layer.padding):
        x = F.pad(x, [size for size in reversed(layer.padding) for _side in range(2)])
    for axis, (size, stride) in enumerate(zip(kernel, layer.stride, strict=True), 2):
        x = x.unfold(axis, size, stride)
    windows = x.movedim(1, 1 + len(kernel)).reshape(-1, layer.weight.size(1))
    y = F.linear(windows, layer.weight, layer.bias)
    return layer.epilogue(
        y.view(layer.output_shape[0], *layer.output_shape[2:], -1).movedim(-1, 1), residual
    )


def require_same_precision(layer: Layer) -> None:
    """Raises `NotExact` if a product would use TF32 where a convolution may not."""
    if layer.weight.is_cuda and layer.weight.dtype == torch.float32:
        agree = convolutions_allow_tf32() or not matmuls_allow_tf32()
        require(agree, "TF32 off for products, as it is for convolutions")


def _matmul_candidates(layer: Layer) -> Iterator[Candidate]:
    kernel = layer.weight.shape[2:]
    if prod(kernel) == 1:
        yield Candidate(((channels_last,), (matmul,)))
    elif all(size <= stride for size, stride in zip(kernel, layer.stride, strict=True)):
        yield Candidate(((matmul,),), Priority.NEARLY_CERTAIN)


@layer_rewrite(candidates=_matmul_candidates, replaces_convolution=True, includes_bias=True)
def matmul(layer: Layer) -> Layer:
    """Multiplies the input's windows by the flattened weight."""
    require(
        layer.groups == max(layer.dilation) == 1 and not layer.transposed, "a plain convolution"
    )
    require_same_precision(layer)
    compute = partial(_multiply_windows, layer.weight.shape[2:])
    return replace(layer, weight=layer.weight.flatten(1).contiguous(), compute=compute)
