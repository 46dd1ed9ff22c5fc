"""Holds one rewritten layer against plain torch.

In a deep residual chain with small weights, a wrong convolution barely moves the output. Here the
convolution, the bias and the residual are made about equally large, so that none hides another.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from profiler.measure.check import relative_error
from profiler.tuning.runtime.layer import Form, Layer

_LARGEST_SCALE = 1000  # inputs must stay within float16
_MOST_UNFOLDED = 1 << 27  # a CPU's float64 convolution copies out every window


def entered(x: Tensor, forms: Sequence[Form]) -> Tensor:
    for form in forms:
        x = form.enter(x, *form.args)
    return x


def converted(layer: Layer, operands: Sequence[Tensor]) -> Tensor:
    """The layer alone, from plain tensors to a plain tensor."""
    y = layer(*map(entered, operands, (layer.takes, layer.gives)))
    for form in reversed(layer.gives):
        y = form.leave(y, *form.args)
    return y


def layer_error(original: Layer, candidate: Layer) -> float:
    """On fresh inputs: the worse of the whole's relative error and the worst element's."""
    weight = original.weight
    windows = prod(original.output[2:]) * original.input[1] * prod(weight.shape[2:])
    affordable = weight.is_cuda or windows <= _MOST_UNFOLDED
    wide = torch.float64 if affordable else torch.promote_types(weight.dtype, torch.float32)
    fields = {name: getattr(original, name) for name in ("weight", "bias", "norm")}
    exact = replace(original, **tree_map_only(Tensor, lambda tensor: tensor.to(wide), fields))

    gain, offset = _magnitudes(exact)
    size = max(offset, 1)
    scales = [min(size / gain, _LARGEST_SCALE) if gain else 1]
    scales += [gain * scales[0] or 1] * original.residual
    operands = [
        torch.randn(tuple(shape), device=weight.device, dtype=weight.dtype).mul_(scale)
        for shape, scale in zip((original.input, original.output), scales, strict=False)
    ]
    # The candidate runs on the whole batch, as it will. One sample of it is enough to compare.
    result = converted(candidate, operands)
    if result.shape != tuple(original.output) or not result.isfinite().all():
        return float("inf")
    ours, truth = result[-1:], exact(*(operand[-1:].to(wide) for operand in operands))
    worst = float((ours - truth).abs().max() / truth.abs().max().clamp(min=1e-30))
    return max(relative_error(ours, truth), worst)


def _magnitudes(layer: Layer) -> tuple[float, float]:
    """Roughly, before the activation: how much it scales its input, and how much it adds."""
    gain = float(layer.weight.norm()) / layer.output[1] ** 0.5
    offsets = [layer.bias]
    if layer.norm:
        mean, variance, scale, shift, epsilon = layer.norm
        factor = (variance + epsilon).rsqrt() * (1 if scale is None else scale)
        gain *= _rms(factor)
        offsets = [mean * factor, shift, None if layer.bias is None else layer.bias * factor]
    return gain, max((_rms(each) for each in offsets if each is not None), default=0)


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())
