"""Keeps the modules that each node of a graph came from, so that a profile can name them."""

from typing import Any

from torch.fx import Graph, Interpreter, Node

from profiler.torch_compat import graph_being_traced

_MODULE_STACK = "nn_module_stack"


def inherit_origin(graph: Graph | None, source: Node) -> None:
    """Gives the source's modules to the nodes that have been added since this was last called."""
    for node in reversed(graph.nodes) if graph else ():
        if _MODULE_STACK in node.meta:
            break
        node.meta[_MODULE_STACK] = source.meta.get(_MODULE_STACK, {})


class Retracing(Interpreter):
    """Runs a graph inside `make_fx`. Each new node gets the origin of the node that made it."""

    def run_node(self, node: Node) -> Any:
        """Runs one node."""
        result = super().run_node(node)
        inherit_origin(graph_being_traced(), node)
        return result
