"""Checks one rewritten layer against plain torch.

In a deep residual chain with small weights, a wrong convolution barely moves the output. Here the
convolution, the bias and the residual are made about equally large, so that none hides another.
"""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error
from profiler.measure.timing import time_single_call
from profiler.torch_compat import cudnn_disabled, map_tensors
from profiler.tuning import estimates
from profiler.tuning.runtime.layer import Layer, call_with_conversions, convolve

_MAX_SCALE = 1000  # Larger inputs could overflow float16.
_MAX_WINDOW_ELEMENTS = {True: 1 << 28, False: 1 << 27}  # These are for a GPU, and for a CPU.
_MAX_REFERENCE_S = 1


class LayerCheck:
    """One random sample of a layer's operands, and the right output for it."""

    def __init__(self, original: Layer) -> None:
        self._original, weight = original, original.weight
        exact = _reference_layer(original)
        gain, offset = _magnitudes(original)
        scales = [min(max(offset, 1) / gain, _MAX_SCALE) if gain else 1]
        if original.has_residual:
            scales.append(gain * scales[0] or 1)
        shapes = original.input_shape, original.output_shape
        self._sizes = [(tuple(shape), scale) for shape, scale in zip(shapes, scales, strict=False)]
        self._sample = [self._random((1, *shape[1:]), scale) for shape, scale in self._sizes]
        truths: list[Tensor] = []
        operands = [operand.to(exact.weight.dtype) for operand in self._sample]
        timing = time_single_call(lambda: truths.append(exact(*operands)), weight.device)
        self._truth, self.reference_s = truths[0], timing.total_s

    def run(self, candidate: Layer) -> tuple[float, float]:
        """Returns the larger of the relative and the worst element's error, and the call's time."""
        # The candidate runs on the whole batch, as it will. Its last sample is enough to compare.
        operands = [self._random(shape, scale) for shape, scale in self._sizes]
        for operand, sample in zip(operands, self._sample, strict=True):
            operand[-1:] = sample
        results: list[Tensor] = []
        seconds = time_single_call(
            lambda: results.append(call_with_conversions(candidate, operands)), operands[0].device
        ).total_s
        if (
            results[0].shape != tuple(self._original.output_shape)
            or not results[0].isfinite().all()
        ):
            return float("inf"), seconds
        ours, truth = results[0][-1:], self._truth
        worst = float((ours - truth).abs().max() / truth.abs().max().clamp(min=1e-30))
        return max(relative_error(ours, truth), worst), seconds

    def _random(self, shape: tuple[int, ...], scale: float) -> Tensor:
        weight = self._original.weight
        return torch.randn(shape, device=weight.device, dtype=weight.dtype).mul_(scale)


def _reference_layer(layer: Layer) -> Layer:
    """Returns the layer in float64 if one sample of that is affordable, or else as it is."""
    weight, batch = layer.weight, layer.input_shape[0]
    positions, channels = layer.output_shape[2:], layer.input_shape[1]
    if layer.transposed:
        positions, channels = layer.input_shape[2:], layer.output_shape[1]
    depthwise_on_gpu = weight.is_cuda and not layer.transposed and layer.groups == channels > 1
    windows = 0 if depthwise_on_gpu else prod(positions) * channels * prod(weight.shape[2:])
    # Torch's own kernels copy out every window, but their time is known, and cuDNN's is not.
    fits = windows <= _MAX_WINDOW_ELEMENTS[weight.is_cuda]
    work = estimates.products(layer) if fits else estimates.direct_products(layer)
    if (
        not (fits or weight.is_cuda)
        or estimates.float64_s(work / batch, weight.is_cuda) > _MAX_REFERENCE_S
    ):
        return layer
    fields = {name: getattr(layer, name) for name in ("weight", "bias", "norm")}
    exact = replace(layer, **map_tensors(lambda tensor: tensor.double(), fields))
    return replace(exact, compute=_convolve_natively) if fits else exact


def _convolve_natively(layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
    with cudnn_disabled():
        return convolve(layer, x, residual)


def _magnitudes(layer: Layer) -> tuple[float, float]:
    """Estimates how much the layer scales its input and adds to it, before the activation."""
    gain = float(layer.weight.double().norm()) / layer.output_shape[1] ** 0.5
    offsets = [layer.bias]
    if layer.norm:
        mean, variance, scale, shift, epsilon = layer.norm
        factor = (variance.double() + epsilon).rsqrt() * (1 if scale is None else scale)
        gain *= _rms(factor)
        offsets = [mean * factor, shift, None if layer.bias is None else layer.bias * factor]
    return gain, max((_rms(each) for each in offsets if each is not None), default=0)


def _rms(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())
