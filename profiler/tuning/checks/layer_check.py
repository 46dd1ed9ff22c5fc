"""Checks one pass of a rewritten layer against float64, on the whole batch.

In a deep residual chain with small weights, a wrong convolution barely moves the output. Here the
weights are random, and the convolution, the bias and the residual are about equally large, so that
none hides another. The batch repeats two samples in a random order, so the reference needs only
those two.
"""

from dataclasses import replace
from math import inf, prod

import torch
from torch import Tensor

from profiler.measure.accuracy import tolerance_of
from profiler.torch_compat import convolutions_allow_tf32, cudnn_disabled
from profiler.tuning.kernels.channel_sums import moments_of_sums
from profiler.tuning.layer import Layer, call_with_conversions, transform_operands
from profiler.tuning.rewrite import Pass, Steps
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.work import direct_products, products, slowest_seconds

_MAX_WINDOW_ELEMENTS = {"cuda": 1 << 28, "cpu": 1 << 27}
_MAX_REFERENCE_S = 2


class LayerCheck:
    """A layer with random weights, random operands for one of its passes, and the right result."""

    def __init__(self, like: Layer, pass_: Pass) -> None:
        self._pass, batch, device = pass_, like.input_shape[0], like.weight.device
        self._generator = torch.Generator(device).manual_seed(0)  # The caller's is not used up.
        self.layer = self._with_random_tensors(like)
        count = min(batch, 2)
        self._picks = torch.randperm(batch, generator=self._generator, device=device) % count
        self._x, self._y = (
            self._random(like.weight, count, *shape[1:])
            for shape in (like.input_shape, like.output_shape)
        )
        if pass_ != Pass.OUTPUT:  # The sum over a large batch must not overflow float16.
            self._y /= 2 ** (batch.bit_length() // 2)
        self._truth = self._reference()

    def operands(self) -> list[Tensor]:
        """Returns (x, *residual), (gradient, weight) or (gradient, x), for the whole batch."""
        if self._pass == Pass.OUTPUT:
            return [it[self._picks] for it in (self._x, self._y)[: 1 + self.layer.has_residual]]
        needs_weight = self._pass == Pass.INPUT_GRADIENT
        return [self._y[self._picks], self.layer.weight if needs_weight else self._x[self._picks]]

    def error(self, result: Tensor) -> float:
        """Returns the larger of the relative error and the worst element's."""
        is_batch = self._pass != Pass.WEIGHT_GRADIENT
        truth = self._truth[self._picks] if is_batch else self._truth.clone()
        if (result.shape, result.dtype) != (truth.shape, self._x.dtype):
            return inf
        return _error(result, truth)

    def error_of_sums(self, rewritten: Layer) -> float:
        """Returns the error of the statistics that a layer's kernel takes of its own output."""
        x, *residual = transform_operands(rewritten, self.operands())
        _, sums = rewritten.compute(rewritten, x, residual[0] if residual else None)
        variances, means = torch.var_mean(self._truth.flatten(2), 2, correction=0)
        moments = moments_of_sums(sums, self.layer.output_shape).flatten(2)
        return _error(moments, torch.stack([means, variances])[:, self._picks])

    def tolerance(self, steps: Steps) -> float:
        """Returns the error that the rounding of one layer with these steps can explain."""
        lowered = [getattr(torch, step[1]) for step in steps if step[0] is lower_precision]
        dtype = lowered[0] if lowered else self._x.dtype
        whole_model = tolerance_of(dtype, self._x.is_cuda and convolutions_allow_tf32())
        return whole_model / 2 if dtype.itemsize == 2 else whole_model

    def _random(self, like: Tensor, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=like.device)
        return values.to(like.dtype)

    def _with_random_tensors(self, like: Layer) -> Layer:
        values = [torch.empty_like(x).copy_(self._random(x, *x.shape)) for x in like.tensors]
        layer = like.with_tensors(values)
        layer.weight.div_((layer.weight.numel() / layer.output_shape[1]) ** 0.5)
        if layer.norm:
            layer.norm[1].abs_().add_(0.5)  # This is the variance.
        return layer

    def _reference(self) -> Tensor:
        """Returns the result in float64 if that is affordable, or else in the layer's dtype."""
        layer, device = self.layer, self._x.device.type
        # Torch's own kernels copy out every window, but their time is known, and cuDNN's is not.
        is_native = _window_elements(layer) <= _MAX_WINDOW_ELEMENTS[device]
        work = (products if is_native else direct_products)(layer) / layer.input_shape[0]
        is_quick = slowest_seconds(layer, work * len(self._x)) <= _MAX_REFERENCE_S
        is_wide = is_quick and (is_native or device == "cuda")
        x, y, *tensors = (
            it.double() if is_wide else it.detach() for it in (self._x, self._y, *layer.tensors)
        )
        layer = layer.with_tensors(tensors)
        with cudnn_disabled(is_wide and is_native):
            if self._pass == Pass.OUTPUT:
                truth = call_with_conversions(layer, [x, y][: 1 + layer.has_residual])
            else:
                leaf = x if self._pass == Pass.INPUT_GRADIENT else layer.weight
                if self._pass == Pass.WEIGHT_GRADIENT:
                    y = y * self._picks.bincount().view(-1, *[1] * (y.dim() - 1))
                with torch.enable_grad():
                    leaf.requires_grad_()
                    [truth] = torch.autograd.grad(replace(layer, bias=None)(x), leaf, y)
        return truth.to(torch.promote_types(self._x.dtype, torch.float32))


def _error(result: Tensor, truth: Tensor) -> float:
    """Returns the larger of the two relative errors. It overwrites `truth`, to save memory."""
    sizes = torch.stack([truth.norm(), truth.norm(inf)]).clamp(min=1e-30)
    truth -= result
    error = (torch.stack([truth.norm(), truth.norm(inf)]) / sizes).max()
    return float(error.nan_to_num(inf, inf))


def _window_elements(layer: Layer) -> int:
    if layer.weight.is_cuda and layer.is_depthwise and not layer.transposed:
        return 0
    positions, channels = layer.output_shape[2:], layer.input_shape[1]
    if layer.transposed:
        positions, channels = layer.input_shape[2:], layer.output_shape[1]
    return prod(positions) * channels * prod(layer.weight.shape[2:])
