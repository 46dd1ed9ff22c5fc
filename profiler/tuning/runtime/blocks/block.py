"""The record that describes a block rewrite, and what the rewrites share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from profiler.tuning.runtime.nodes import value_key, value_of
from profiler.tuning.sites import Operand


class Builder:
    """Adds the nodes that take the place of one block. `last` is the block's last node.

    A compiled step of fixed sizes chooses its own layouts. Elsewhere, a result keeps the block's.
    """

    def __init__(self, last: Node, is_compiled_step: bool) -> None:
        self._last, self.is_compiled_step = last, is_compiled_step

    def call(
        self, fn: Callable[..., Any], *args: Any, value: Any = None, at: Node | None = None
    ) -> Node:
        """Adds a call before `at`, or else before the block's end. It gets the block's origin.

        A call that autocast would change must be given its `value`.
        """
        with self._last.graph.inserting_before(at or self._last):
            node = self._last.graph.call_function(fn, args)
        if value is None:
            with torch.enable_grad():
                value = fn(*map_arg(args, value_of))
        node.meta = {**self._last.meta, value_key(self._last): value}
        return node

    def finish(self, result: Node) -> None:
        """Puts the result in the place of the block, and removes what only the block used."""
        if not self.is_compiled_step:
            y = value_of(self._last)
            result = self.call(_in_traced_order(Operand.of_example(y)), result, value=y)
        self._last.replace_all_uses_with(result)
        first = self._last.all_input_nodes[0]
        result.graph.erase_node(self._last)
        if not first.users:
            result.graph.erase_node(first)


def _in_traced_order(like: Operand) -> Callable[[Tensor], Tensor]:
    def in_traced_order(y: Tensor) -> Tensor:
        return like.with_its_order(y)

    return in_traced_order


class BlockRewrite(NamedTuple):
    """`replace` adds the nodes that compute what the block does, and returns the last of them."""

    ends_block: Callable[[Node], bool]
    replace: Callable[[Node, Builder], Node]
    needs_inductor: bool = False  # Its ops are slower until a compiler has fused them.
    in_inference: bool = True
    in_training: bool = True
    step_settings: Mapping[str, object] = {}  # Inductor gets these for a training step.


def is_fixed_float(x: object, least_dimensions: int) -> bool:
    """Returns whether this is a floating-point tensor whose sizes are plain numbers above zero."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() >= least_dimensions):
        return False
    return all(type(size) is int and size for size in x.shape)


def per_axis(sizes: Any, rank: int) -> list[Any]:
    """Repeats a setting that was given once for all axes."""
    given = [*sizes] if isinstance(sizes, Sequence) else [sizes]
    return given * rank if len(given) == 1 else given
