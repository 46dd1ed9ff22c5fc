"""Reads what a node calls, returns and changes.

The functions are for Dynamo's graphs, unless their docstrings speak of ATen.
"""

import re
from operator import getitem
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from profiler.torch_compat import base_of, op_schema, tree_leaves

# These ops draw their numbers in the order of their first operand's memory.
DRAWS_BY_LAYOUT = re.compile(r"\w*dropout_?|rand\w*_like|bernoulli|poisson|rrelu|gumbel_softmax")


def op_name(node: Node) -> str:
    """Returns the name of a node's ATen op without its overload, such as "add"."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def example_of(node: Any) -> Any:
    """Returns a node's fake value from Dynamo. An in-place op's is the same as its operand's."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def value_key(node: Node) -> str:
    """Returns where a node's `meta` has its fake value, which differs in an exported program."""
    return "example_value" if "example_value" in node.meta else "val"


def value_of(node: Node) -> Any:
    """Returns a node's fake value, from Dynamo or from `torch.export`."""
    return node.meta.get(value_key(node))


def has_fixed_sizes(x: Tensor) -> bool:
    """Returns whether a fake tensor's sizes and strides are plain numbers, and not symbols."""
    return all(type(it) is int for it in (*x.shape, *x.stride()))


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
    return tree_leaves(graph.output_node().args)


def example_tensors_of(nodes: Any) -> list[Tensor]:
    """Returns all the fake tensors in these nodes' values."""
    return [x for x in tree_leaves(map_arg(nodes, example_of)) if isinstance(x, Tensor)]


def needs_gradient(graph: GraphModule) -> bool:
    """Returns whether autograd records any op of a graph."""
    ops = [node for node in graph.graph.nodes if node.op != "placeholder"]
    return any(x.grad_fn for x in example_tensors_of(ops))


def writes_in_place(node: Node) -> bool:
    """Returns whether this ATen op writes to one of its operands."""
    return bool((schema := op_schema(node)) and schema.is_mutable)


def is_library_op(node: Node) -> bool:
    """Returns whether cuDNN or cuBLAS runs this ATen op, so that a compiler cannot fuse it."""
    return op_name(node) in ("convolution", "_convolution", "mm", "addmm", "bmm")


def is_channels_last(node: Node) -> bool:
    """Returns whether this node of an ATen graph is a dense tensor with its channels innermost."""
    value = node.meta["val"]
    return bool(value.dim() > 1 and value.movedim(1, -1).is_contiguous())


def graphs_in(graph: GraphModule) -> list[GraphModule]:
    """Returns a graph and those inside it. A checkpoint's ops are in a graph of their own."""
    return [part for part in graph.modules() if isinstance(part, GraphModule)]


def copy_of_graph(source: GraphModule) -> GraphModule:
    """Copies the nodes, with their example values, of a graph and of the graphs inside it."""
    graph = Graph()
    graph.output(graph.graph_copy(source.graph, {}))
    copy = GraphModule(source, graph)
    for name, child in copy.named_children():
        if isinstance(child, GraphModule):
            setattr(copy, name, copy_of_graph(child))
    return copy


def pinned(x: Tensor) -> Tensor:
    """Makes Inductor keep a tensor's strides, for an op that draws in the order of its memory.

    On a GPU it stores a tensor in any order, unless that is read through `as_strided`. Its CPU code
    can fail on such a read.
    """
    return x.as_strided(x.shape, x.stride()) if isinstance(x, Tensor) and x.is_cuda else x
