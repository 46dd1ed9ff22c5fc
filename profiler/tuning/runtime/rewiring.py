"""Builds the graph again around rewritten layers, converting a tensor only where it must."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from profiler.tuning.runtime.capture import Captured
from profiler.tuning.runtime.layer import Form, Step, rewritten, unchanged
from profiler.tuning.runtime.matching import Site, op_name

Plan = Mapping[str, Sequence[Step]]  # the rewrites of each distinct layer

# These take any layout, as pointwise ops do. Any other op gets the strides that it was seen with.
ANY_LAYOUT = r".*_pool.d.*|upsample.*|.*_pad(_nd|.d)|cat|mean|pixel_shuffle|getitem|_to_copy"


def restride(x: Tensor, strides: Sequence[int]) -> Tensor:
    if x.stride() == strides:
        return x
    if all(a == b or size == 1 for a, b, size in zip(x.stride(), strides, x.shape, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def rewire(captured: Captured, sites: Sequence[Site], plan: Plan) -> GraphModule:
    chosen = {site.last: site for site in sites if str(site.layer) in plan}
    layers = {old: rewritten(old, plan[str(old)]) for old in {s.layer for s in chosen.values()}}
    graph, parts = Graph(), dict[str, Any]()
    held: dict[Node, dict[tuple[Form, ...], Node]] = {}  # each value, first as it was made
    loose: set[Node] = set()  # those whose strides may have changed

    def fetch(node: Node, forms: tuple[Form, ...] = ()) -> Node:
        if forms not in held[node]:
            made = next(iter(held[node]))
            if made[: len(forms)] == forms:
                form, source = made[len(forms)], fetch(node, made[: len(forms) + 1])
                held[node][forms] = graph.call_function(form.leave, (source, *form.args))
            else:
                form, source = forms[-1], fetch(node, forms[:-1])
                held[node][forms] = graph.call_function(form.enter, (source, *form.args))
        return held[node][forms]

    def as_seen(node: Node, strides: Sequence[int] | None = None) -> Node:
        if node not in loose and not strides:
            return fetch(node)
        return fetch(node, (Form(restride, unchanged, (strides or node.meta["val"].stride(),)),))

    for node in captured.graph.graph.nodes:
        if site := chosen.get(node):
            parts[node.name] = layer = layers[site.layer]
            operands = tuple(map(fetch, site.operands, (layer.takes, layer.gives)))
            held[node] = {layer.gives: graph.call_module(node.name, operands)}
            loose.add(node)
        elif node.op == "output":
            graph.output(list(map(as_seen, node.args[0], captured.strides)))
        else:
            easy = torch.Tag.pointwise in getattr(node.target, "tags", ())
            easy = easy or bool(re.fullmatch(ANY_LAYOUT, op_name(node)))
            args, keywords = map_arg((node.args, node.kwargs), fetch if easy else as_seen)
            held[node] = {(): graph.create_node(node.op, node.target, args, keywords)}
            loose |= {node} if easy and loose & {*node.all_input_nodes} else set()
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    for node in graph.find_nodes(op="get_attr"):
        parts[node.target] = getattr(captured.graph, node.target)
    return GraphModule(parts, graph)
