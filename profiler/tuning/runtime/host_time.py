"""Shortens the time that the host needs to run a rewritten layer's graph, op by op.

A rewrite adds dozens of small ops around its kernel. With no CUDA graph to replay them, they can
keep the GPU waiting for longer than the rewrite saves.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from profiler.tuning.kernels.custom_ops import FUNCTION_OF_OP
from profiler.tuning.layer import restride
from profiler.tuning.runtime.nodes import writes_in_place


def with_less_host_time(source: GraphModule) -> GraphModule:
    """Returns a copy that computes the same from real tensors, with autograd off."""
    graph, may_merge_views = Graph(), not mutates(source)
    constants: dict[Node, Any] = {}
    copies: dict[Node, Node] = {}
    for node in source.graph.nodes:
        if node.op == "get_attr":
            constants[node] = getattr(source, node.target)
        elif _is_worth_storing(node) and constants.keys() >= {*node.all_input_nodes}:
            args, keywords = map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **keywords)
        if node in constants:
            copies[node] = graph.get_attr(node.name)
        elif may_merge_views and (base := _base_of_views(node)) is not node:
            copies[node] = _one_view(graph, copies[base], base.meta["val"], node.meta["val"])
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target in FUNCTION_OF_OP:
                copies[node].target = FUNCTION_OF_OP[node.target]
    graph.eliminate_dead_code()
    return GraphModule({node.name: constants[node] for node in constants}, graph)


def mutates(graph: GraphModule) -> bool:
    """Returns whether any op of the graph writes in place."""
    return any(map(writes_in_place, graph.graph.nodes))


def _is_worth_storing(node: Node) -> bool:
    """Returns whether this could be a kernel's bias of zeros, or indices into a weight."""
    if node.target is torch.ops.aten.zeros.default:
        return all(user.target in FUNCTION_OF_OP or user.op == "output" for user in node.users)
    dtype = getattr(node.meta.get("val"), "dtype", None)
    return node.op == "call_function" and dtype in (torch.int64, torch.bool)


def _base_of_views(node: Node) -> Node:
    """Returns the start of the chain of views that ends in this node."""
    if not getattr(node.target, "is_view", False):
        return node
    base = node.all_input_nodes[0]
    # Strides do not describe a conjugate, or the real view of a complex tensor.
    values = node.meta.get("val"), base.meta.get("val")
    is_plain = all(isinstance(x, Tensor) and not (x.is_complex() or x.is_neg()) for x in values)
    return _base_of_views(base) if is_plain else node


def _one_view(graph: Graph, base: Node, traced_base: Tensor, view: Tensor) -> Node:
    offset = view.storage_offset() - traced_base.storage_offset()
    if (view.shape, view.stride(), offset) == (traced_base.shape, traced_base.stride(), 0):
        return base
    layout = traced_base.stride(), tuple(view.shape), view.stride(), offset
    return graph.call_function(_strided_view, (base, *layout))


def _strided_view(base: Tensor, base_strides: Any, shape: Any, strides: Any, offset: int) -> Tensor:
    base = restride(base, base_strides)  # A library may choose another layout than tracing did.
    return base.as_strided(shape, strides, base.storage_offset() + offset)
