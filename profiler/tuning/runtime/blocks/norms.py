"""A group or instance norm takes its statistics from sums by channel.

In channels last, a group's elements lie far apart, and torch's own form reads them slowly. Sums by
channel read the tensor in its order. Inductor joins them with whatever comes before, such as a
convolution's bias, and the rest with the activation.
"""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder, has_fixed_sizes
from profiler.tuning.runtime.nodes import value_of

_MIN_PIXELS = 256  # A smaller image is not worth the further kernels.
# The sums are of the distances from the mean of one row in this many. That mean is within the root
# of this many standard deviations of the true one, so the variance loses at most five bits.
_SAMPLED_ROWS = 32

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
    return dict(zip(_ARGUMENT_NAMES[node.target], node.args, strict=False)) | node.kwargs


def _ends_block(node: Node) -> bool:
    if node.target not in _ARGUMENT_NAMES or not has_fixed_sizes(value_of(node), 3):
        return False
    has_state = any(map(_arguments(node).get, _STATE))
    return not has_state and prod(value_of(node).shape[2:]) >= _MIN_PIXELS


def _replace(node: Node, builder: Builder) -> Node:
    given, y = _arguments(node), value_of(node)
    tensors = (given.get(name) for name in ("input", "weight", "bias"))
    settings = given.get("num_groups", y.size(1)), given.get("eps", 1e-5), y.dtype
    return builder.call(norm_by_channel_sums, *tensors, *settings, value=y)


def norm_by_channel_sums(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
    dtype: torch.dtype,
) -> Tensor:
    """Returns what `group_norm` does, in `dtype`. It computes in at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    shape = x.size(1), *[1] * (x.dim() - 2)
    weight = x.new_ones(shape, dtype=wide) if weight is None else weight.to(wide).reshape(shape)
    bias = x.new_zeros(shape, dtype=wide) if bias is None else bias.to(wide).reshape(shape)
    y: Tensor = _Norm.apply(x.to(wide), weight, bias, groups, epsilon)
    return y.to(dtype)


class _Norm(torch.autograd.Function):
    """Each pass takes two sums by channel, and is then linear in the large tensors."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, epsilon: float
    ) -> Tensor:
        pivot = _stored(_by_group(_by_channel(x[:, :, ::_SAMPLED_ROWS]), groups))
        distances = x - pivot
        mean = _by_group(_by_channel(distances), groups)
        variance = _by_group(_by_channel(distances * distances), groups) - mean * mean
        scale = (variance.clamp(min=0) + epsilon).rsqrt()
        ctx.groups = groups
        ctx.save_for_backward(x, weight, pivot, mean, scale)
        return distances * _stored(scale * weight) + _stored(bias - mean * scale * weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, pivot, mean, scale = ctx.saved_tensors
        distances, pixels = x - pivot, prod(x.shape[2:])
        of_bias = _by_channel(grad)
        of_weight = (_by_channel(grad * distances) - mean * of_bias) * scale
        slope = -_by_group(weight * of_weight, ctx.groups) * scale * scale
        offset = -_by_group(weight * of_bias, ctx.groups) * scale - slope * mean
        x_grad = grad * _stored(scale * weight) + distances * _stored(slope) + _stored(offset)
        return x_grad, pixels * of_weight.sum(0), pixels * of_bias.sum(0), None, None


def _by_channel(values: Tensor) -> Tensor:
    """Returns the mean of each channel of each sample."""
    return values.mean([*range(2, values.dim())], keepdim=True)


def _by_group(means: Tensor, groups: int) -> Tensor:
    """Gives each channel the mean of its group."""
    grouped: Tensor = means.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)


def _stored(small: Tensor) -> Tensor:
    """Inductor stores a tensor that is read through `as_strided`.

    Otherwise it would compute this one again for each pixel, and then store a large one instead.
    """
    return (small := small.contiguous()).as_strided(small.shape, small.stride())


# Inductor stores a value that reads more tensors than its threshold, however small they are. By
# default that is the activation's gradient, in float32, which costs more than computing it twice.
channel_statistics = BlockRewrite(
    _ends_block, _replace, needs_inductor=True, step_settings={"realize_reads_threshold": 8}
)
