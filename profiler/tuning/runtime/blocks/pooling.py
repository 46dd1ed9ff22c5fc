"""Max pooling in training, with a backward pass that only compares bytes.

Inductor's own turns each stored offset back into an index, several times for every input, so its
arithmetic and not memory holds it back. Here the input is cut into cells as large as the stride.
Every cell lies under its windows in the same way, so each offset to compare with is a constant.
"""

from collections.abc import Sequence
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from profiler.tuning.kernels.geometry import blocks_of, round_up
from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder, is_fixed_float, per_axis
from profiler.tuning.runtime.nodes import value_of

_RANKS: dict[object, int] = {F.max_pool2d: 2, torch.max_pool2d: 2}
_RANKS |= {F.max_pool3d: 3, torch.max_pool3d: 3}
_NAMES = "input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
_MAX_TAPS = 16  # Each tap is an op of its own, so more would compile slowly.


class _Axis(NamedTuple):
    """How the windows lie along one axis."""

    size: int
    output_size: int
    taps: int
    stride: int
    padding: int

    @property
    def reach(self) -> int:
        """The number of windows over one cell."""
        return blocks_of(self.taps, self.stride)

    @property
    def cells(self) -> int:
        """The number of cells, from the start of the padding to the end of the input."""
        return blocks_of(self.padding + self.size, self.stride)


def _axes(node: Node) -> list[_Axis]:
    """Returns an empty list for a node that is no such pooling."""
    rank, given = _RANKS.get(node.target, 0), dict(zip(_NAMES, node.args, strict=False))
    given |= node.kwargs
    if not (rank and is_fixed_float(y := value_of(node), rank + 2) and y.requires_grad):
        return []
    [x, *others] = map(value_of, node.all_input_nodes)
    if others or not is_fixed_float(x, 0) or max(per_axis(given.get("dilation", 1), 1)) > 1:
        return []
    settings = (taps := given["kernel_size"]), given.get("stride") or taps, given.get("padding", 0)
    return [*map(_Axis, x.shape[2:], y.shape[2:], *(per_axis(it, rank) for it in settings))]


def _ends_block(node: Node) -> bool:
    axes = _axes(node)
    return bool(axes) and prod(it.reach * it.stride for it in axes) <= _MAX_TAPS


def _replace(node: Node, builder: Builder) -> Node:
    axes = _axes(node)

    def max_pool_by_cells(x: Tensor) -> Tensor:
        y: Tensor = _MaxPool.apply(x.movedim(1, -1), axes)
        return y.movedim(-1, 1)

    return builder.call(max_pool_by_cells, *node.all_input_nodes, value=value_of(node))


def _padded(x: Tensor, amounts: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    return F.pad(x, [0, 0, *(it for pair in reversed(amounts) for it in pair)], value=value)


def _number(taps: Sequence[Any], axes: Sequence[_Axis]) -> Any:
    """Numbers a window's taps, with room for those that a cell has beyond the window's end."""
    number = 0
    for tap, axis in zip(taps, axes, strict=True):
        number = number * round_up(axis.taps, axis.stride) + tap
    return number


class _MaxPool(torch.autograd.Function):
    """Its tensors have the channels last. Among equal values, it picks the one that torch does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
        amounts = [(it.padding, it.taps) for it in axes]
        values = _padded(x, amounts, -inf)
        is_inside = _padded(torch.ones_like(x, dtype=torch.bool), amounts)
        best = x.new_full((len(x), *(it.output_size for it in axes), x.size(-1)), -inf)
        chosen = torch.full_like(best, -1, dtype=torch.int8)
        for taps in product(*(range(it.taps) for it in axes)):
            pairs = zip(taps, axes, strict=True)
            at = [slice(i, i + it.output_size * it.stride, it.stride) for i, it in pairs]
            value = values[:, *at]
            wins = (value > best) | value.isnan() | (is_inside[:, *at] & (chosen < 0))
            best, chosen = value.where(wins, best), chosen.masked_fill(wins, _number(taps, axes))
        ctx.axes = axes
        ctx.save_for_backward(chosen)
        return best

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        axes: Sequence[_Axis] = ctx.axes
        amounts = [(it.reach - 1, it.cells - it.output_size) for it in axes]
        grads, chosen = (_padded(it, amounts) for it in (grad, ctx.saved_tensors[0]))
        # Each axis becomes two: the cell, and the place within it.
        places = [
            torch.arange(it.stride, device=grad.device).view(-1, *[1] * (2 * (len(axes) - i) - 1))
            for i, it in enumerate(axes)
        ]
        total = grad.new_zeros((), dtype=torch.promote_types(grad.dtype, torch.float32))
        for backs in product(*(range(it.reach) for it in axes)):
            at, taps = list[Any]([slice(None)]), []
            for back, place, it in zip(backs, places, axes, strict=True):
                at += [slice(first := it.reach - 1 - back, first + it.cells), None]
                taps.append(place + back * it.stride)
            is_chosen = chosen[*at] == _number(taps, axes).to(torch.int8)
            total = total + grads[*at].to(total.dtype).where(is_chosen, 0)
        whole = total.reshape(len(grad), *(it.cells * it.stride for it in axes), -1)
        inside = (slice(it.padding, it.padding + it.size) for it in axes)
        return whole[:, *inside].to(grad.dtype), None


gather_pool_gradient = BlockRewrite(_ends_block, _replace, needs_inductor=True, in_inference=False)
