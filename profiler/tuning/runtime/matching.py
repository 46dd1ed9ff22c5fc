"""Finds the layers in a captured graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from profiler.tuning.runtime.capture import op_name
from profiler.tuning.runtime.constants import Constants
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.torch_private import op_schema

ACTIVATIONS = {"relu", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "tanh"}


class LayerMatch(NamedTuple):
    """One place in the graph where a layer is called."""

    layer: Layer  # Matches that use the same weights share one `Layer`.
    operands: list[Node]  # The input, and the residual if there is one.
    output: Node
    convolution: Node


def find_layers(graph: GraphModule, known: Constants | None = None) -> list[LayerMatch]:
    """Returns each convolution with constant weights, with the ops that only it feeds."""
    known = known or Constants(graph)
    constants, evaluate = known.nodes, known.value
    matches = []
    distinct: dict[object, Layer] = {}
    claimed_adds: set[Node] = set()
    for node in graph.graph.nodes:
        if op_name(node) in ("convolution", "_convolution") and constants >= {*node.args[1:3]}:
            match = match_convolution(node, evaluate)
            match = _extend_with_batch_norm(match, constants, evaluate)
            match = _extend_with_activation(_extend_with_residual(match, claimed_adds))
            layer = match.layer
            key = (
                str(layer),
                str(layer.activation),
                *map(id, (layer.weight, layer.bias, *layer.norm)),
            )
            matches.append(match._replace(layer=distinct.setdefault(key, layer)))
    return matches


def _only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def match_convolution(conv: Any, evaluate: Callable[[Any], Any]) -> LayerMatch:
    """Returns a convolution's node as a layer. `evaluate` gives the value of a weight's node."""
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = conv.args[:9]
    output_shape = conv.meta["val"].shape

    def per_axis(sizes: list[int]) -> list[int]:
        return [*sizes] * (len(output_shape) - 2) if len(sizes) == 1 else [*sizes]

    layer = Layer(
        input_shape=x.meta["val"].shape,
        output_shape=output_shape,
        weight=evaluate(weight),
        bias=evaluate(bias),
        stride=per_axis(stride),
        padding=per_axis(padding),
        dilation=per_axis(dilation),
        output_padding=per_axis(output_padding),
        transposed=transposed,
        groups=groups,
    )
    return LayerMatch(layer, [x], conv, conv)


def _extend_with_batch_norm(
    match: LayerMatch, constants: set[Node | None], evaluate: Callable[[Any], Any]
) -> LayerMatch:
    node = _only_user(match.output)
    if not (node and "batch_norm" in op_name(node)):
        return match
    args = dict(zip([each.name for each in op_schema(node).arguments], node.args, strict=False))
    statistics = [args.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
    # The op returns a tuple, of which only the first item, the output, may be used.
    used = [user for user in node.users if user.users]
    if args.get("training") or not constants >= {*statistics} or [u.args[1] for u in used] != [0]:
        return match
    norm = (*map(evaluate, statistics), args.get("eps", args.get("epsilon")))
    return match._replace(layer=replace(match.layer, norm=norm), output=used[0])


def _extend_with_residual(match: LayerMatch, claimed_adds: set[Node]) -> LayerMatch:
    """Where two convolutions meet in an add, the first one claims it."""
    node = _only_user(match.output)
    if not (node and op_name(node) == "add") or node in claimed_adds:
        return match
    other = node.args[1] if node.args[0] is match.output else node.args[0]
    if not isinstance(other, Node) or other is match.output or node.kwargs.get("alpha", 1) != 1:
        return match
    y, residual = match.output.meta["val"], other.meta.get("val")
    if residual is None or (residual.shape, residual.dtype) != (y.shape, y.dtype):
        return match
    claimed_adds.add(node)
    layer = replace(match.layer, has_residual=True)
    return match._replace(layer=layer, operands=[*match.operands, other], output=node)


def _extend_with_activation(match: LayerMatch) -> LayerMatch:
    node = _only_user(match.output)
    if not (node and op_name(node) in ACTIVATIONS):
        return match
    in_place_op, args = getattr(torch.ops.aten, f"{op_name(node)}_"), node.args[1:]
    # It must map 0 to 0, so that channels which were added as padding stay zero.
    if in_place_op(torch.zeros(()), *args, **node.kwargs):
        return match
    layer = replace(match.layer, activation=(in_place_op, args, node.kwargs))
    return match._replace(layer=layer, output=node)
