"""Keeps a change of layout from changing which tensors share their memory.

In channels last, `flatten` may copy where it gave a view, and `contiguous` may give a view where it
copied. A later write in place would then be lost, or would reach a tensor that it must not.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph

from profiler.tuning.layer import restride
from profiler.tuning.runtime.nodes import (
    bases_changed_by,
    example_of,
    example_tensors_of,
    name_of,
    returned_by,
    written_by,
)

# Whether these ops return a view or a copy depends on their operand's strides.
_COPIES_BY_LAYOUT = re.compile(r"(view|reshape)(_as)?|flatten|ravel|contiguous")


def keep_aliasing(graph: Graph) -> None:
    """Restores a tensor's eager strides right after it is made, wherever its layout matters."""
    pending = _storages_whose_layout_matters(graph)
    inputs = graph.find_nodes(op="placeholder")
    for node in [*graph.nodes]:
        value = example_of(node)
        if isinstance(value, Tensor) and (storages := _storages_of(node) & pending):
            pending -= storages
            users = [*node.users]
            with graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                kept = graph.call_function(_as_traced, (node, tuple(value.shape), value.stride()))
            kept.meta["example_value"] = value
            for user in users:
                user.replace_input_with(node, kept)


def _storages_whose_layout_matters(graph: Graph) -> set[UntypedStorage]:
    """Returns the storages of outputs, and of the operands that another layout would affect.

    Those are the operands of `as_strided`, and of each op that gives a view or a copy when its
    operand or its result is written later.
    """
    # The caller may write to an output, so it counts as written at the end.
    written_later = _storages_of(returned_by(graph))
    found = set(written_later)
    for node in reversed(graph.nodes):
        name, operand = name_of(node), _storages_of(node.args[:1])
        if _COPIES_BY_LAYOUT.fullmatch(name) or (name == "to" and "memory_format" in node.kwargs):
            if written_later & (operand | _storages_of(node)):
                found |= operand
        elif name.startswith("as_strided"):
            found |= operand
        if bases_changed_by(node):
            written_later |= _storages(written_by(node))
    return found


def _storages_of(nodes: Any) -> set[UntypedStorage]:
    return _storages(example_tensors_of(nodes))


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors if x.layout == torch.strided}


def _as_traced(x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Returns `x` with the traced strides, or unchanged if it does not have the traced shape.

    After an op such as `squeeze_`, Dynamo has only the later shape and strides, which do not fit.
    """
    return restride(x, strides) if x.shape == shape else x
