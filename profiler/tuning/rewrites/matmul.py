"""A matrix product: exact for one group, not transposed.

It pays where windows do not overlap, as in 1×1 and patch layers, since no input is copied twice.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.runtime.layer import Layer, require


def multiply_windows(kernel: torch.Size, layer: Layer, x: Tensor, z: Tensor | None) -> Tensor:
    if any(layer.padding):
        x = F.pad(x, [size for size in reversed(layer.padding) for _ in "ab"])
    for axis, (size, stride) in enumerate(zip(kernel, layer.stride, strict=True), 2):
        x = x.unfold(axis, size, stride)
    windows = x.movedim(1, 1 + len(kernel)).reshape(-1, layer.weight.size(1))
    y = F.linear(windows, layer.weight, layer.bias)
    return layer.finish(y.view(layer.output[0], *layer.output[2:], -1).movedim(-1, 1), z)


def matmul(layer: Layer) -> Layer:
    """Multiply the input's windows by the flattened weight."""
    require(
        layer.groups == max(layer.dilation) == 1 and not layer.transposed, "a plain convolution"
    )
    backends: Any = torch.backends
    tf32 = [each.fp32_precision == "tf32" for each in (backends.cudnn.conv, backends.cuda.matmul)]
    forbidden = layer.weight.is_cuda and layer.weight.dtype == torch.float32 and tf32 == [0, 1]
    require(not forbidden, "TF32 off for matrix products, as it is for convolutions")
    compute = partial(multiply_windows, layer.weight.shape[2:])
    return replace(layer, weight=layer.weight.flatten(1).contiguous(), compute=compute)
