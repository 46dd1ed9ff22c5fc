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
    wide, pixels = torch.promote_types(x.dtype, torch.float32), [*range(2, x.dim())]

    def group_mean(values: Tensor) -> Tensor:
        """Each channel gets its group's mean."""
        by_channel: Tensor = values.mean(pixels, keepdim=True).unflatten(1, (groups, -1))
        return by_channel.mean(2, keepdim=True).expand_as(by_channel).flatten(1, 2)

    def per_channel(values: Tensor) -> Tensor:
        return values.to(wide).reshape(-1, *[1] * len(pixels))

    # The result does not depend on this shift, so it needs no gradient.
    distances = x.to(wide) - group_mean(x.detach()[:, :, ::_SAMPLED_ROWS].to(wide))
    mean = group_mean(distances)
    scale = ((group_mean(distances * distances) - mean * mean).clamp(min=0) + epsilon).rsqrt()
    y = (distances - mean) * (scale if weight is None else scale * per_channel(weight))
    return (y if bias is None else y + per_channel(bias)).to(dtype)


channel_statistics = BlockRewrite(_ends_block, _replace, needs_inductor=True)
