"""Holds Inductor to the traced layouts where they matter, in a graph of ATen ops.

It stores a tensor that it computes in any order, unless that tensor is read through `as_strided`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from profiler.torch_compat import example_sizes
from profiler.torch_compat.inductor import is_random_op
from profiler.tuning.runtime.nodes import is_channels_last, is_library_op, op_name

aten = torch.ops.aten


def pin_layouts(graph: Graph) -> None:
    """Pins the operands of random ops, and one part of each concatenation in channels last."""
    for node in [*graph.nodes]:
        for operand in _operands_to_pin(node):
            x = operand.meta["val"]
            with graph.inserting_before(node):
                sizes = _as_arguments(x.shape, aten.sym_size.int, operand)
                strides = _as_arguments(x.stride(), aten.sym_stride.int, operand)
                pinned = graph.call_function(aten.as_strided.default, (operand, sizes, strides))
            pinned.meta = operand.meta.copy()
            node.replace_input_with(operand, pinned)


def _as_arguments(numbers: Sequence[Any], read: Any, operand: Node) -> list[int | Node]:
    """A number that is a symbol must be read from the operand, by a node of its own."""
    return [
        it if type(it) is int else operand.graph.call_function(read, (operand, axis))
        for axis, it in enumerate(numbers)
    ]


def _operands_to_pin(node: Node) -> list[Node]:
    if is_random_op(node):  # It draws its numbers in the order of its operand's memory.
        return [it for it in node.all_input_nodes if _has_order(it.meta["val"])]
    if op_name(node) == "cat" and is_channels_last(node) and not node.meta["val"].is_contiguous():
        # Unless one part has a fixed layout, Inductor may make the whole contiguous and copy it.
        parts = [it for it in node.all_input_nodes if is_channels_last(it)]
        if parts and all(map(_has_free_layout, parts)):
            return [min(parts, key=lambda it: it.meta["val"].size(1))]
    return []


def _has_order(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and 0 not in example_sizes(value.stride())


def _has_free_layout(node: Node) -> bool:
    is_aten_op = getattr(node.target, "namespace", "aten") == "aten" and node.op == "call_function"
    return is_aten_op and not (is_library_op(node) or getattr(node.target, "is_view", False))
