"""A group or instance norm takes its statistics from sums by channel.

In channels last, a group's elements lie far apart, and torch's own form reads them slowly. Sums by
channel read the tensor in its order. Inductor joins them with whatever comes before, such as a
convolution's bias, and the rest with the activation.

A batch norm in training is left to Inductor, whose own form reads the tensor in order already.
"""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder, is_fixed_float
from profiler.tuning.runtime.moments import CHANNEL_MOMENTS, by_channel, means_and_variances, stored
from profiler.tuning.runtime.nodes import value_of

_MIN_PIXELS = 256  # A smaller image is not worth the further kernels.
_GROUP_NORM = "input", "num_groups", "weight", "bias", "eps"
_INSTANCE_SETTINGS = "use_input_stats", "momentum", "eps"
_STATE = "running_mean", "running_var"
_INSTANCE_OP = "input", "weight", "bias", *_STATE, *_INSTANCE_SETTINGS
_ARGUMENT_NAMES: dict[object, tuple[str, ...]] = {
    F.group_norm: _GROUP_NORM,
    torch.group_norm: _GROUP_NORM,
    torch.ops.aten.group_norm.default: _GROUP_NORM,
    F.instance_norm: ("input", *_STATE, "weight", "bias", *_INSTANCE_SETTINGS),
    torch.instance_norm: _INSTANCE_OP,
    torch.ops.aten.instance_norm.default: _INSTANCE_OP,
}


def _arguments(node: Node) -> dict[str, Any]:
    given = dict(zip(_ARGUMENT_NAMES[node.target], node.args, strict=False))
    return {"weight": None, "bias": None, "eps": 1e-5} | given | node.kwargs


def _ends_block(node: Node) -> bool:
    if node.target not in _ARGUMENT_NAMES or not is_fixed_float(value_of(node), 3):
        return False
    has_state = any(map(_arguments(node).get, _STATE))
    return not has_state and prod(value_of(node).shape[2:]) >= _MIN_PIXELS


def _replace(node: Node, builder: Builder) -> Node:
    given, y = _arguments(node), value_of(node)
    tensors = (given[name] for name in ("input", "weight", "bias"))
    settings = given.get("num_groups", y.size(1)), given["eps"], y.dtype
    is_inference = not (builder.is_compiled_step or y.requires_grad)
    return builder.call(norm_by_channel_sums, *tensors, *settings, is_inference, value=y)


def norm_by_channel_sums(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
    dtype: torch.dtype,
    is_inference: bool = False,
) -> Tensor:
    """Returns what `group_norm` does, in `dtype`. It computes in at least float32."""
    # In inference, the op lets the kernel before it supply the statistics. Training avoids the op's
    # `torch.stack`, which would make the partitioner save the norm's activations in float32.
    means, variances = CHANNEL_MOMENTS(x) if is_inference else means_and_variances(x.detach())
    wide = torch.promote_types(x.dtype, torch.float32)
    shape = x.size(1), *[1] * (x.dim() - 2)
    weight = x.new_ones(shape, dtype=wide) if weight is None else weight.to(wide).reshape(shape)
    bias = x.new_zeros(shape, dtype=wide) if bias is None else bias.to(wide).reshape(shape)
    mean = _by_group(means, groups)
    variance = _by_group(variances + (means - mean) * (means - mean), groups)
    pivot, scale = stored(mean.to(wide)), (variance.clamp(min=0) + epsilon).to(wide).rsqrt()
    y: Tensor = _Norm.apply(x.to(wide), weight, bias, pivot, (mean - pivot).to(wide), scale, groups)
    return y.to(dtype)


class _Norm(torch.autograd.Function):
    """Normalises with the given statistics, and includes their gradient in the backward pass.

    `pivot` is the mean rounded to the input's dtype, and `rest` is what that rounding lost.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        pivot: Tensor,
        rest: Tensor,
        scale: Tensor,
        groups: int,
    ) -> Tensor:
        ctx.groups = groups
        ctx.save_for_backward(x, weight, pivot, rest, scale)
        return (x - pivot) * stored(scale * weight) + stored(bias - rest * scale * weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, pivot, rest, scale = ctx.saved_tensors
        distances, pixels = x - pivot, prod(x.shape[2:])
        of_bias = by_channel(grad)
        of_weight = (by_channel(grad * distances) - rest * of_bias) * scale
        slope = -_by_group(weight * of_weight, ctx.groups) * scale * scale
        offset = -_by_group(weight * of_bias, ctx.groups) * scale - slope * rest
        x_grad = grad * stored(scale * weight) + distances * stored(slope) + stored(offset)
        return x_grad, pixels * of_weight.sum(0), pixels * of_bias.sum(0), *[None] * 4


def _by_group(means: Tensor, groups: int) -> Tensor:
    """Gives each channel the mean of its group."""
    grouped: Tensor = means.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)


# Inductor stores a value that reads more tensors than its threshold, however small they are. By
# default that is the activation's gradient, in float32, which costs more than computing it twice.
channel_statistics = BlockRewrite(
    _ends_block, _replace, needs_inductor=True, step_settings={"realize_reads_threshold": 8}
)
