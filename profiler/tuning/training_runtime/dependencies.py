"""Finds which values of a graph from Dynamo each of its outputs may send a gradient to."""

from collections import defaultdict
from functools import reduce
from operator import getitem, or_
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.torch_private import base_of, sets_grad_mode, tree_flatten


class Dependencies(NamedTuple):
    """What each output is computed from. A node may be listed needlessly, but none is missing."""

    of_outputs: list[set[Node]]  # Each has the nodes that went into one output, inputs included.
    inputs: list[Node]

    def inputs_of_outputs(self) -> list[set[int]]:
        """Returns the positions of the inputs that went into each output."""
        return [{i for i, x in enumerate(self.inputs) if x in nodes} for nodes in self.of_outputs]


def example_of(node: Any) -> Any:
    """Returns a node's fake value from Dynamo. An in-place op's is the same as its operand's."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    """Returns the name of the function or method that a node calls, or "" if it calls none."""
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if is_call else ""


def written_by(node: Node) -> list[Tensor]:
    """Returns what a node makes or changes. One with no result, like `x[0] = y`, changes `x`."""
    return example_tensors_of(node) or example_tensors_of(node.args[:1])


def bases_changed_by(node: Node) -> set[int]:
    """Returns the `id` of each base that a node may change, judged by it returning an operand."""
    is_pure_method = node.op == "call_method" and not str(node.target).endswith("_")
    if is_pure_method or node.target is getitem or not node.op.startswith("call_"):
        return set()
    operands = {*map(id, example_tensors_of(node.all_input_nodes))}
    return {id(base_of(y)) for y in written_by(node) if id(y) in operands}


def returned_by(graph: Graph) -> list[Any]:
    """Returns the nodes, and any constants, that a graph returns."""
    return tree_flatten(graph.output_node().args)[0]


def example_tensors_of(nodes: Any) -> list[Tensor]:
    """Returns all the fake tensors in these nodes' values."""
    return tensors_of(map_arg(nodes, example_of))


def dependencies_in(graph: Graph) -> Dependencies:
    """Returns what each output depends on. A write through any view of a tensor counts too."""
    *nodes, _ = graph.nodes
    # This maps the `id` of a node or a base to a mask, in which bit n stands for `nodes[n]`.
    upstream, grad_enabled = defaultdict[int, int](int), True

    def read(*operands: Any) -> int:
        keys = [*operands, *map(base_of, example_tensors_of(operands))]
        return reduce(or_, (upstream[id(key)] for key in keys), 0)

    for position, node in enumerate(nodes):
        if sets_grad_mode(node):
            grad_enabled = bool(node.args[0])
        elif grad_enabled and node.target != "detach":
            found = read(*node.all_input_nodes) | 1 << position
            for key in (node, *map(base_of, written_by(node))):
                upstream[id(key)] |= found
    masks = [*map(read, returned_by(graph))]
    return Dependencies(
        [{node for at, node in enumerate(nodes) if mask >> at & 1} for mask in masks],
        [node for node in nodes if node.op == "placeholder"],
    )
