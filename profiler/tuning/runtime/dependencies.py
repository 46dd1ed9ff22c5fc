"""Finds which values of a graph from Dynamo each of its outputs may send a gradient to."""

from collections import defaultdict
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from profiler.torch_compat import base_of, sets_grad_mode
from profiler.tuning.runtime.nodes import example_tensors_of, returned_by, written_by


class Dependencies(NamedTuple):
    """What each output is computed from. A node may be listed needlessly, but none is missing."""

    of_outputs: list[set[Node]]  # Each has the nodes that went into one output, inputs included.
    inputs: list[Node]

    def inputs_of_outputs(self) -> list[set[int]]:
        """Returns the positions of the inputs that went into each output."""
        return [{i for i, x in enumerate(self.inputs) if x in nodes} for nodes in self.of_outputs]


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
