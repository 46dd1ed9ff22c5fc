"""Makes a kernel compute a layer's weight gradient, through a custom op.

Several programs share the pixels, and each stores its own sums. Torch adds those up,
so the kernels need no atomics and give the same bits on every run.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.kernels.custom_ops import custom_op
from profiler.tuning.kernels.geometry import height_and_width
from profiler.tuning.kernels.launch import (
    Launch,
    dense_strides,
    op_geometry,
    op_schema_of,
    parse_launch,
    require_plain_convolution,
)
from profiler.tuning.layer import Layer, restride, to_channels_last
from profiler.tuning.rewrite import require


@dataclass(frozen=True, eq=False)
class GradientCall:
    """The `compute` of a layer that takes an input and the output's gradient."""

    kernel: Any
    launch: Launch  # Its output is the shares' sums.
    channels_last: bool  # This is the layout in which the kernel reads both operands.
    op: Any
    op_arguments: tuple[Any, ...]

    def __call__(self, layer: Layer, x: Tensor, grad: Tensor | None) -> Tensor:
        """Returns the weight's gradient."""
        assert grad is not None
        operands = (_laid_out(it, self.channels_last) for it in (grad, x))
        result: Tensor = self.op(*operands, *self.op_arguments)
        return result

    def compile(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles the kernel for a card."""
        with torch.cuda.device(device):
            self.kernel.warmup(dtype, dtype, torch.float32, grid=(1,), **self.launch.constants)


def require_depthwise_gradient(layer: Layer) -> None:
    """Raises `NotExact` for a layer whose weight gradient no generated kernel can compute."""
    require_plain_convolution(layer)
    require(layer.is_depthwise and max(layer.dilation) == 1, "a depthwise layer, not dilated")


def with_gradient_kernel(
    layer: Layer, kernel: Any, shares: int, programs: int, **constants: Any
) -> Layer:
    """Returns a layer that runs `kernel(x, grad, sums)` on contiguous tensors."""
    down, across = height_and_width(layer)
    sizes = {
        "BATCH": layer.input_shape[0],
        "CHANNELS": layer.groups,
        "HEIGHT": down.size,
        "WIDTH": across.size,
        "OUT_HEIGHT": down.output_size,
        "OUT_WIDTH": across.output_size,
        "KERNEL_HEIGHT": down.taps,
        "KERNEL_WIDTH": across.taps,
        "STRIDE_DOWN": down.stride,
        "STRIDE_RIGHT": across.stride,
        "ABOVE": down.padding,
        "LEFT": across.padding,
        "SHARES": shares,
    }
    return with_gradient_launch(layer, kernel, programs, sizes | constants, channels_last=False)


def with_gradient_launch(
    layer: Layer, kernel: Any, programs: int, constants: dict[str, Any], *, channels_last: bool
) -> Layer:
    """Returns a layer that runs `kernel(x, grad, sums)` with all these constants."""
    weight = layer.weight
    launch = Launch(
        [*layer.input_shape],
        dense_strides(layer.input_shape, channels_last),
        [constants["SHARES"], *weight.shape],
        [weight.numel(), *dense_strides(weight.shape, channels_last)],
        programs,
        constants | {"enable_fp_fusion": True},
    )
    name, run = kernel.__name__.removeprefix("fuseprof_"), partial(_run, kernel, channels_last)
    op = custom_op(name, op_schema_of("Tensor grad, Tensor x"), run, _empty_gradient)
    arguments = *op_geometry(layer), launch.to_json()
    return replace(layer, compute=GradientCall(kernel, launch, channels_last, op, arguments))


def launch_gradient_into(
    sums: Tensor, kernel: Any, launch: Launch, x: Tensor, grad: Tensor
) -> None:
    """Fills `sums`. The gradient must have the kernel's layout."""
    sizes = launch.constants
    pixels = prod(sizes.get("OUT_SIZES") or [sizes["OUT_HEIGHT"], sizes["OUT_WIDTH"]])
    fits = [*x.shape] == launch.input_shape and x.dtype == grad.dtype
    if not fits or grad.numel() != x.size(0) * sums.size(1) * pixels:
        raise ValueError("a generated kernel was given other operands than it was built for")
    tensors = restride(x, tuple(launch.input_strides)), grad, sums
    launch.start(kernel, launch.programs, tensors, tensors)


def _laid_out(x: Tensor, channels_last: bool) -> Tensor:
    return to_channels_last(x) if channels_last else x.contiguous()


def _run(kernel: Any, channels_last: bool, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    launch = parse_launch(arguments[-1])
    sums = grad.new_empty_strided(launch.output_shape, launch.output_strides, dtype=torch.float32)
    launch_gradient_into(sums, kernel, launch, x, _laid_out(grad, channels_last))
    total = sums.sum(0) if len(sums) > 1 else sums[0]
    return restride(total.to(grad.dtype), tuple(launch.output_strides[1:]))


def _empty_gradient(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    launch = parse_launch(arguments[-1])
    return grad.new_empty_strided(launch.output_shape[1:], launch.output_strides[1:])
