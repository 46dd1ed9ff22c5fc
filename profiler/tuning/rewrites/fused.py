"""cuDNN's fused op is exact for a 2-d or 3-d convolution, not transposed, that ends in relu."""

from dataclasses import replace

import torch
from torch import Tensor

from profiler.torch_compat import is_deterministic
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    layer_rewrite,
    require,
)


def _convolve_fused(layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
    arguments = layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
    if residual is None:
        return torch.cudnn_convolution_relu(x, layer.weight, *arguments)
    return torch.cudnn_convolution_add_relu(x, layer.weight, residual, 1, *arguments)


@layer_rewrite(fuses_epilogue=True)
def cudnn_fused(layer: Layer) -> Layer:
    """Runs the convolution, the bias, the add and the relu as one cuDNN call."""
    cudnn = torch.backends.cudnn
    require(layer.weight.is_cuda and torch.version.cuda and cudnn.enabled, "cuDNN")
    require(layer.weight.dtype != torch.float64, "at most 32 bits")
    require(not is_deterministic(), "the deterministic flag off, since the op ignores it")
    require(len(layer.stride) > 1 and not (layer.transposed or layer.norm), "a plain convolution")
    require(layer.activation and layer.activation[0] is torch.ops.aten.relu_, "a relu")
    require(layer.residual_slope == 1, "a residual that is added as it is")
    # Given no bias, torch would fill one with zeros on every call.
    bias = layer.weight.new_zeros(layer.output_shape[1]) if layer.bias is None else layer.bias
    return replace(layer, bias=bias, compute=_convolve_fused)
