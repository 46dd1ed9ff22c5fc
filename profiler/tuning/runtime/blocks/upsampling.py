"""Nearest-neighbour upsampling and the convolution after it are one transposed convolution.

Each small pixel lies under several taps, whose weights are added up. For a doubling and a 3×3
kernel, that leaves 4/9 of the arithmetic, and the large input is never written.
"""

import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder, is_fixed_float, per_axis
from profiler.tuning.runtime.nodes import op_name, value_of
from profiler.tuning.sites import CONVOLUTION_FUNCTIONS

# Torch finds a pixel's source through the factor's rounded reciprocal, which is safe up to here.
_MAX_FACTOR = 4
_NEAREST_OP = re.compile(r"_?upsample_nearest(_exact)?\dd\.vec")


class _Convolution(NamedTuple):
    """Its fields are the arguments of `conv2d` and its kin."""

    input: Node
    weight: Node
    bias: Node | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    @property
    def reach(self) -> list[int]:
        """For each axis, how much less than the full convolution's padding it has."""
        taps, padding = value_of(self.weight).shape[2:], self.padding
        if isinstance(padding, str):  # An even kernel's "same" is uneven, and gets too much here.
            padding = [0 if padding == "valid" else n // 2 if n % 2 else n for n in taps]
        return [n - 1 - it for n, it in zip(taps, per_axis(padding, len(taps)), strict=True)]


def _ends_block(node: Node) -> bool:
    if node.target not in CONVOLUTION_FUNCTIONS or "transpose" in op_name(node):
        return False
    conv = _Convolution(*node.args, **node.kwargs)  # type: ignore[arg-type]
    if {*node.all_input_nodes} - {*conv[:3]} or len(conv.input.users) > 1:
        return False
    factors, weight = _factors(conv.input), value_of(conv.weight)
    if not (factors and is_fixed_float(weight, 3) and weight.dim() == len(factors) + 2):
        return False
    steps = [*per_axis(conv.stride, 1), *per_axis(conv.dilation, 1)]
    return max(steps) == 1 and min(conv.reach) >= 0 and conv.input not in conv[1:3]


def _factors(node: Node) -> list[int]:
    """Returns each axis's factor if the node only repeats pixels, and otherwise an empty list."""
    if node.target is F.interpolate:
        names = "input", "size", "scale_factor", "mode", "align_corners"
        given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
        is_nearest, scales = "nearest" in given.get("mode", "nearest"), given.get("scale_factor")
    else:
        is_nearest = bool(_NEAREST_OP.fullmatch(getattr(node.target, "__name__", "")))
        scales = node.args[2] if is_nearest else None
    if not is_nearest or len(node.all_input_nodes) > 1:
        return []
    small, large = value_of(node.all_input_nodes[0]), value_of(node)
    if scales is not None:  # The sizes would not tell, since 2.05 can double them too.
        ratios = per_axis(scales, small.dim() - 2)
    elif is_fixed_float(small, 3):
        ratios = [a / b for a, b in zip(large.shape[2:], small.shape[2:], strict=True)]
    else:
        return []
    is_whole = all(it == int(it) for it in ratios) and 1 < max(ratios) <= _MAX_FACTOR
    return [*map(int, ratios)] if is_whole else []


def _replace(node: Node, builder: Builder) -> Node:
    conv = _Convolution(*node.args, **node.kwargs)  # type: ignore[arg-type]
    large, factors = conv.input, _factors(conv.input)
    # The small image is now read later, and an op in between might write to it.
    copies = large.next is not node
    small = builder.call(_cast, large.all_input_nodes[0], value_of(large).dtype, copies, at=large)
    weight = builder.call(spread_weight, conv.weight, factors, conv.groups)
    transposed = getattr(torch, f"conv_transpose{len(factors)}d")
    settings = tuple(factors), tuple(conv.reach), 0, conv.groups
    return builder.call(transposed, small, weight, conv.bias, *settings, value=value_of(node))


def _cast(x: Tensor, dtype: torch.dtype, copies: bool) -> Tensor:
    return x.to(dtype, copy=copies)


def spread_weight(weight: Tensor, factors: list[int], groups: int) -> Tensor:
    """Returns the transposed convolution's weight. It is rounded once, after all the sums."""
    spread: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    wide = torch.promote_types(weight.dtype, torch.float32)
    spread = spread.flip([*range(2, weight.dim())]).to(wide)
    for later_axes, factor in enumerate(reversed(factors)):
        first, *others = (
            F.pad(spread, [0, 0] * later_axes + [shift, factor - 1 - shift])
            for shift in range(factor)
        )
        spread = sum(others, first)
    return spread.to(weight.dtype).contiguous()


fold_upsampling = BlockRewrite(_ends_block, _replace)
