"""Finds the layers in a graph of ATen ops."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from profiler.torch_compat import CONVOLUTION_OPS, op_schema
from profiler.tuning.layer import Layer
from profiler.tuning.runtime.nodes import op_name
from profiler.tuning.sites import layer_of

ACTIVATIONS = {"relu", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "tanh"}


class LayerMatch(NamedTuple):
    """One place in the graph where a layer is called."""

    layer: Layer  # Its tensors are zeros.
    operands: list[Node]  # The input, and the residual if there is one.
    weights: list[Node]  # These compute the layer's `tensors`.
    output: Node
    convolution: Node


def find_layers(graph: GraphModule) -> list[LayerMatch]:
    """Returns each convolution, with the ops that only it feeds."""
    made: dict[object, Tensor] = {}

    def zeros_for(node: Any) -> Any:
        if (x := node and node.meta["val"]) is None:
            return None
        if (key := (x.shape, x.stride(), x.dtype, x.device)) not in made:
            made[key] = zeros_like(x)
        return made[key]

    matches, claimed_adds = [], set[Node]()
    for node in graph.graph.nodes:
        if node.target in CONVOLUTION_OPS and _has_real_work(node):
            x, *weights = node.args[:3]
            layer = layer_of(node, *map(zeros_for, weights))
            match = LayerMatch(layer, [x], [*filter(None, weights)], node, node)
            match = _extend_with_batch_norm(match, zeros_for)
            matches.append(_extend_with_activation(_extend_with_residual(match, claimed_adds)))
    return matches


def zeros_like(fake: Tensor) -> Tensor:
    """Returns a real tensor like a node's value."""
    return torch.empty_strided(
        fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
    ).zero_()


def _has_real_work(convolution: Node) -> bool:
    y = convolution.meta["val"]
    return bool(y.numel() and y.is_floating_point() and y.device.type in ("cpu", "cuda"))


def _only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _extend_with_batch_norm(match: LayerMatch, zeros_for: Callable[[Any], Any]) -> LayerMatch:
    node = _only_user(match.output)
    if not (node and "batch_norm" in op_name(node) and node.args[0] is match.output):
        return match
    args = dict(zip([each.name for each in op_schema(node).arguments], node.args, strict=False))
    statistics = [args.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
    # The op returns a tuple, of which only the first item, the output, may be used.
    used = [user for user in node.users if user.users]
    updates = args.get("training") or "with_update" in op_name(node)
    if updates or not statistics[0] or [user.args[1] for user in used] != [0]:
        return match
    norm = (*map(zeros_for, statistics), args.get("eps", args.get("epsilon")))
    weights = [*match.weights, *filter(None, statistics)]
    return match._replace(layer=replace(match.layer, norm=norm), weights=weights, output=used[0])


def _extend_with_residual(match: LayerMatch, claimed_adds: set[Node]) -> LayerMatch:
    """Where two convolutions meet in an add, the first one claims it."""
    node = _only_user(match.output)
    if not (node and op_name(node) == "add") or node in claimed_adds:
        return match
    other = node.args[1] if node.args[0] is match.output else node.args[0]
    if not isinstance(other, Node) or other is match.output or node.kwargs.get("alpha", 1) != 1:
        return match
    y, residual = match.output.meta["val"], other.meta.get("val")
    if not isinstance(residual, Tensor) or (residual.shape, residual.dtype) != (y.shape, y.dtype):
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
