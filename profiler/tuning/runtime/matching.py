"""Finds the layers in a captured graph."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from profiler.tuning.runtime.layer import Layer

# Each maps 0 to 0, so channels that were added as padding stay empty.
ACTIVATIONS = {"relu", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "tanh"}


class Site(NamedTuple):
    layer: Layer  # sites with the same weights share one
    operands: list[Node]  # x, and z if there is one
    last: Node


def op_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def follower(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def find_sites(graph: GraphModule) -> list[Site]:
    """Each convolution whose weights do not depend on the inputs, with what it alone feeds."""
    fixed: set[Node | None] = {None}
    for node in graph.graph.nodes:
        if node.op != "placeholder" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)

    @cache
    def value(node: Any) -> Any:
        if node is None or node.op == "get_attr":
            return node and getattr(graph, node.target)
        args, keywords = map_arg((node.args, node.kwargs), value)
        return node.target(*args, **keywords)

    sites: dict[Node, Site] = {}
    layers: dict[object, Layer] = {}
    claimed: set[Node] = set()

    for conv in graph.graph.nodes:
        if op_name(conv) not in ("convolution", "_convolution") or not fixed >= {*conv.args[1:3]}:
            continue
        x, weight, bias, stride, padding, dilation, transposed, extra, groups = conv.args[:9]
        y, last, operands = conv.meta["val"], conv, [x]
        sizes = [[*v] * ((y.dim() - 2) // len(v)) for v in (stride, padding, dilation, extra)]
        shapes = x.meta["val"].shape, y.shape
        layer = Layer(*shapes, value(weight), value(bias), *sizes, transposed, groups)  # type: ignore[call-arg,arg-type]
        if (node := follower(last)) and "batch_norm" in op_name(node):
            names = [argument.name for argument in node.target._schema.arguments]
            given = dict(zip(names, node.args, strict=False))
            stats = [given.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
            used = [user for user in node.users if user.users]
            if not given.get("training") and fixed >= {*stats} and [u.args[1] for u in used] == [0]:
                epsilon = given.get("eps", given.get("epsilon"))
                layer, last = replace(layer, norm=(*map(value, stats), epsilon)), used[0]
        if (node := follower(last)) and op_name(node) == "add" and node not in claimed:
            z = node.args[node.args[0] is last]
            other = z.meta.get("val") if isinstance(z, Node) and z is not last else None
            alike = other is not None and (other.shape, other.dtype) == (y.shape, y.dtype)
            if alike and node.kwargs.get("alpha", 1) == 1:
                claimed.add(node)
                layer, last, operands = replace(layer, residual=True), node, [x, z]
        if (node := follower(last)) and op_name(node) in ACTIVATIONS:
            activation = getattr(torch.ops.aten, f"{op_name(node)}_"), node.args[1:], node.kwargs
            if not activation[0](torch.zeros(()), *node.args[1:], **node.kwargs):
                layer, last = replace(layer, activation=activation), node
        same = str(layer), str(layer.activation), *map(id, (layer.weight, layer.bias, *layer.norm))
        sites[last] = Site(layers.setdefault(same, layer), operands, last)
    return list(sites.values())
