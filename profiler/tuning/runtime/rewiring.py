"""Rebuilds a graph around rewritten layers, and converts a tensor only where that is needed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from profiler.tuning.runtime.capture import Captured
from profiler.tuning.runtime.layer import TensorTransform, unchanged
from profiler.tuning.runtime.matching import LayerMatch, op_name
from profiler.tuning.runtime.rewrite import Step, apply_steps

Plan = Mapping[str, Sequence[Step]]  # The rewrites of each distinct layer, by its description.

# These ops accept any layout, as pointwise ops do. Others get the strides they were captured with.
ANY_LAYOUT = r".*_pool.d.*|upsample.*|.*_pad(_nd|.d)|cat|mean|pixel_shuffle|getitem|_to_copy"


def restride(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns the same values with these strides. It copies only if the memory order differs."""
    if x.stride() == strides:
        return x
    if all(a == b or size == 1 for a, b, size in zip(x.stride(), strides, x.shape, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def rewire(captured: Captured, matches: Sequence[LayerMatch], plan: Plan) -> GraphModule:
    """Returns a new graph in which each layer that the plan names has been rewritten."""
    planned = {match.output: match for match in matches if str(match.layer) in plan}
    layers = {old: apply_steps(old, plan[str(old)]) for old in {m.layer for m in planned.values()}}
    graph, attributes = Graph(), dict[str, Any]()
    # For each old node, these are its new nodes, by the transforms that have been applied to them.
    # The first entry is the one that was computed. The others were converted from it.
    versions: dict[Node, dict[tuple[TensorTransform, ...], Node]] = {}
    strides_may_differ: set[Node] = set()

    def transformed(node: Node, wanted: tuple[TensorTransform, ...] = ()) -> Node:
        if wanted not in versions[node]:
            computed = next(iter(versions[node]))
            if computed[: len(wanted)] == wanted:  # Undo one transform that is not wanted.
                transform = computed[len(wanted)]
                fn, source = transform.inverse, transformed(node, computed[: len(wanted) + 1])
            else:
                transform = wanted[-1]
                fn, source = transform.forward, transformed(node, wanted[:-1])
            versions[node][wanted] = graph.call_function(fn, (source, *transform.args))
        return versions[node][wanted]

    def with_captured_strides(node: Node, strides: Sequence[int] | None = None) -> Node:
        if node not in strides_may_differ and not strides:
            return transformed(node)
        strides = strides or node.meta["val"].stride()
        return transformed(node, (TensorTransform(restride, unchanged, (strides,)),))

    for node in captured.graph.graph.nodes:
        if match := planned.get(node):
            attributes[node.name] = layer = layers[match.layer]
            transforms = layer.input_transforms, layer.output_transforms
            operands = tuple(map(transformed, match.operands, transforms))
            versions[node] = {layer.output_transforms: graph.call_module(node.name, operands)}
            strides_may_differ.add(node)
        elif node.op == "output":
            graph.output(list(map(with_captured_strides, node.args[0], captured.output_strides)))
        else:
            pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            any_layout = pointwise or re.fullmatch(ANY_LAYOUT, op_name(node))
            convert = transformed if any_layout else with_captured_strides
            args, keywords = map_arg((node.args, node.kwargs), convert)
            versions[node] = {(): graph.create_node(node.op, node.target, args, keywords)}
            if any_layout and strides_may_differ.intersection(node.all_input_nodes):
                strides_may_differ.add(node)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    for node in graph.find_nodes(op="get_attr"):
        attributes[node.target] = getattr(captured.graph, node.target)
    return GraphModule(attributes, graph)
