"""Checks one rewritten layer against plain torch.

In a deep residual chain with small weights, a wrong convolution barely moves the output. Here the
convolution, the bias and the residual are made about equally large, so that none hides another.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error
from profiler.torch_compat import map_tensors
from profiler.tuning.runtime.layer import Layer

_MAX_SCALE = 1000  # Larger inputs could overflow float16.
_MAX_WINDOW_ELEMENTS = 1 << 27  # In float64, a CPU copies out every window, so this is limited.


def transform_operands(layer: Layer, operands: Sequence[Tensor]) -> list[Tensor]:
    """Converts a layer's input, and its residual if it has one, to the form that it takes."""
    results = []
    for x, transforms in zip(
        operands, (layer.input_transforms, layer.output_transforms), strict=False
    ):
        for transform in transforms:
            x = transform.forward(x, *transform.args)
        results.append(x)
    return results


def call_with_conversions(layer: Layer, operands: Sequence[Tensor]) -> Tensor:
    """Computes a rewritten layer from ordinary tensors, and converts its output back."""
    y = layer(*transform_operands(layer, operands))
    for transform in reversed(layer.output_transforms):
        y = transform.inverse(y, *transform.args)
    return y


def layer_error(original: Layer, candidate: Layer) -> float:
    """Returns the larger of the relative error and the worst element's error, on random inputs."""
    weight = original.weight
    windows = prod(original.output_shape[2:]) * original.input_shape[1] * prod(weight.shape[2:])
    affordable = weight.is_cuda or windows <= _MAX_WINDOW_ELEMENTS
    wide = torch.float64 if affordable else torch.promote_types(weight.dtype, torch.float32)
    fields = {name: getattr(original, name) for name in ("weight", "bias", "norm")}
    exact = replace(original, **map_tensors(lambda tensor: tensor.to(wide), fields))

    gain, offset = _magnitudes(exact)
    size = max(offset, 1)
    scales = [min(size / gain, _MAX_SCALE) if gain else 1]
    if original.has_residual:
        scales.append(gain * scales[0] or 1)
    operands = [
        torch.randn(tuple(shape), device=weight.device, dtype=weight.dtype).mul_(scale)
        for shape, scale in zip((original.input_shape, original.output_shape), scales, strict=False)
    ]
    # The candidate runs on the whole batch, as it will. One sample of it is enough to compare.
    result = call_with_conversions(candidate, operands)
    if result.shape != tuple(original.output_shape) or not result.isfinite().all():
        return float("inf")
    ours, truth = result[-1:], exact(*(operand[-1:].to(wide) for operand in operands))
    worst = float((ours - truth).abs().max() / truth.abs().max().clamp(min=1e-30))
    return max(relative_error(ours, truth), worst)


def _magnitudes(layer: Layer) -> tuple[float, float]:
    """Estimates how much the layer scales its input and adds to it, before the activation."""
    gain = float(layer.weight.norm()) / layer.output_shape[1] ** 0.5
    offsets = [layer.bias]
    if layer.norm:
        mean, variance, scale, shift, epsilon = layer.norm
        factor = (variance + epsilon).rsqrt() * (1 if scale is None else scale)
        gain *= _rms(factor)
        offsets = [mean * factor, shift, None if layer.bias is None else layer.bias * factor]
    return gain, max((_rms(each) for each in offsets if each is not None), default=0)


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())
