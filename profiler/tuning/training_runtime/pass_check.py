"""Checks a layer's passes against float64, on the whole batch, at the cost of one sample.

Every sample is the same random one, times a power of two. A convolution is linear, so the right
result of each follows exactly from the reference of that one.
"""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.rewrite import Pass
from profiler.tuning.training_runtime.passes import LayerPass

# One layer's rounding is well below these. On a GPU, float32 may be computed in TF32.
_PASS_TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
}
_PASS_TOLERANCE_WITH_TF32 = 5e-3


class PassCheck:
    """Random operands of one layer, and the right results for them."""

    def __init__(self, layer: Layer) -> None:
        dtype, device = layer.weight.dtype, layer.weight.device
        generator = torch.Generator(device).manual_seed(0)  # The caller's numbers are not used up.

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device).to(dtype)

        batch, inputs, outputs = layer.input_shape[0], layer.input_shape[1:], layer.output_shape[1:]
        self._x, self._grad = random(1, *inputs), random(1, *outputs)
        self._weight = random(*layer.weight.shape) / layer.weight[0].numel() ** 0.5
        self._bias = [] if layer.bias is None else [random(outputs[0])]
        # A sample's two factors have the same sign, so that none cancels another in the sum.
        signs = random(batch, *[1] * len(inputs)).sign() / 2 ** (batch.bit_length() // 2)
        self._x_factors, self._grad_factors = (
            signs * 2 ** random(*signs.shape).round().clamp(-1, 1) for _ in range(2)
        )
        if self._bias:
            self._bias[0] /= 2 ** (batch.bit_length() // 2)
        x, weight = self._x.double().requires_grad_(), self._weight.double().requires_grad_()
        with torch.enable_grad():
            y = replace(layer, weight=weight, bias=None)(x)
        gradients = torch.autograd.grad(y, (x, weight), self._grad.double())
        self._references = dict(zip(Pass, (y.detach(), *gradients), strict=True))
        self.tolerance = _PASS_TOLERANCES[dtype]
        if dtype == torch.float32 and device.type == "cuda" and convolutions_use_tf32():
            self.tolerance = _PASS_TOLERANCE_WITH_TF32

    def operands(self, name: Pass) -> list[Tensor]:
        """Returns the operands of a pass, for the whole batch."""
        if name == Pass.OUTPUT:
            return [self._x * self._x_factors, self._weight, *self._bias]
        other = self._weight if name == Pass.INPUT_GRADIENT else self._x * self._x_factors
        return [self._grad * self._grad_factors, other]

    @torch.no_grad()
    def error(self, layer_pass: LayerPass) -> float:
        """Returns the larger of the relative error and the worst element's."""
        name, reference = layer_pass.name, self._references[layer_pass.name]
        result = layer_pass(*self.operands(name))
        reference = reference.to(torch.promote_types(result.dtype, torch.float32))
        if name == Pass.WEIGHT_GRADIENT:
            truth = reference * (self._x_factors.double() * self._grad_factors).sum()
        else:
            truth = reference * (self._x_factors if name == Pass.OUTPUT else self._grad_factors)
        if name == Pass.OUTPUT and self._bias:
            truth += self._bias[0].view(-1, *[1] * (truth.dim() - 2))
        if (result.shape, result.dtype) != (truth.shape, self._x.dtype):
            return inf
        sizes = torch.stack([truth.norm(), truth.norm(inf)]).clamp(min=1e-30)
        truth -= result
        return float((torch.stack([truth.norm(), truth.norm(inf)]) / sizes).max())


def convolutions_use_tf32() -> bool:
    """Returns whether torch's flags let a convolution on a GPU use TF32."""
    return bool(getattr(torch.backends.cudnn, "conv").fp32_precision == "tf32")  # noqa: B009
