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
    op: Any
    op_arguments: tuple[Any, ...]

    def __call__(self, layer: Layer, x: Tensor, grad: Tensor | None) -> Tensor:
        """Returns the weight's gradient."""
        assert grad is not None
        operands = (_laid_out(it, self.launch.constants) for it in (grad, x))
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
    return with_gradient_launch(layer, kernel, programs, sizes | constants)


def with_gradient_launch(
    layer: Layer, kernel: Any, programs: int, constants: dict[str, Any]
) -> Layer:
    """Returns a layer that runs `kernel(x, grad, sums)` with all these constants."""
    is_last, weight = _takes_channels_last(constants), layer.weight
    launch = Launch(
        [*layer.input_shape],
        dense_strides(layer.input_shape, is_last),
        [constants["SHARES"], *weight.shape],
        [weight.numel(), *dense_strides(weight.shape, is_last)],
        programs,
        constants | {"enable_fp_fusion": True},
    )
    arguments = *op_geometry(layer), launch.to_json()
    return replace(layer, compute=GradientCall(kernel, launch, _gradient_op(kernel), arguments))


def launch_gradient_into(
    sums: Tensor, kernel: Any, launch: Launch, x: Tensor, grad: Tensor
) -> None:
    """Fills `sums`."""
    sizes = launch.constants
    pixels = prod(sizes.get("OUT_SIZES") or [sizes["OUT_HEIGHT"], sizes["OUT_WIDTH"]])
    fits = [*x.shape] == launch.input_shape and x.dtype == grad.dtype
    if not fits or grad.numel() != x.size(0) * sums.size(1) * pixels:
        raise ValueError("a generated kernel was given other operands than it was built for")
    x = restride(x, tuple(launch.input_strides))
    tensors = x, _laid_out(grad, sizes), sums
    launch.start(kernel, launch.programs, tensors, tensors)


def _takes_channels_last(constants: dict[str, Any]) -> bool:
    """Returns whether these are the general gradient kernel's, which reads channels last."""
    return "OUT_SIZES" in constants


def _laid_out(x: Tensor, constants: dict[str, Any]) -> Tensor:
    return to_channels_last(x) if _takes_channels_last(constants) else x.contiguous()


def _gradient_op(kernel: Any) -> Any:
    name = kernel.__name__.removeprefix("fuseprof_")
    schema = op_schema_of("Tensor grad, Tensor x")
    return custom_op(name, schema, partial(_run_gradient_op, kernel), _empty_gradient)


def _run_gradient_op(kernel: Any, grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    launch = parse_launch(arguments[-1])
    sums = grad.new_empty_strided(launch.output_shape, launch.output_strides, dtype=torch.float32)
    launch_gradient_into(sums, kernel, launch, x, grad)
    return _empty_gradient(grad, x, *arguments).copy_(sums.sum(0) if len(sums) > 1 else sums[0])


def _empty_gradient(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    launch = parse_launch(arguments[-1])
    return grad.new_empty_strided(launch.output_shape[1:], launch.output_strides[1:])
