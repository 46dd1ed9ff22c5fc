"""Finds the layers in a graph of ATen ops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from profiler.torch_compat import CONVOLUTION_OPS, example_sizes, op_schema
from profiler.tuning.layer import Layer
from profiler.tuning.runtime.moments import CHANNEL_MOMENTS
from profiler.tuning.runtime.nodes import has_fixed_sizes, op_name
from profiler.tuning.sites import layer_of

ACTIVATIONS = {"relu", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "mish", "tanh"}
_MAX_PARTS = 8


class LayerMatch(NamedTuple):
    """One place in the graph where a layer is called."""

    layer: Layer  # Its tensors are zeros.
    operands: list[Node]  # The input, and the residual if there is one.
    weights: list[Node]  # These compute the layer's `tensors`.
    output: Node
    convolution: Node
    parts: Sequence[Node] = ()  # The input is a concatenation of these.


def find_layers(graph: GraphModule) -> list[LayerMatch]:
    """Returns each convolution, with the ops that only it feeds or that only feed layers."""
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
            match = _extend_with_residual(_extend_with_batch_norm(match, zeros_for), claimed_adds)
            matches.append(_with_its_norm(_extend_with_activation(_extend_with_shuffle(match))))
    outputs = {it.output for it in matches}
    return [_extend_with_parts(_extend_with_input_activation(it, outputs)) for it in matches]


def zeros_like(fake: Tensor) -> Tensor:
    """Returns a real tensor like a node's value."""
    return torch.empty_strided(
        fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
    ).zero_()


def _has_real_work(convolution: Node) -> bool:
    """Where sizes vary, a layer's weights and settings must still be fixed."""
    y, operands = convolution.meta["val"], convolution.all_input_nodes
    if not all(isinstance(it.meta["val"], Tensor) for it in operands):
        return False
    weight: Any = convolution.args[1]
    is_fixed = has_fixed_sizes(weight.meta["val"])
    is_float = y.is_floating_point() and y.device.type in ("cpu", "cuda")
    return is_fixed and is_float and 0 not in example_sizes(y.shape)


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
    layer, after = replace(match.layer, has_residual=True), _only_user(node)
    # A slope above 1 is that of `activate_first`, which undoes the activation that a layer stored.
    slope = (*other.args, 0)[1] if op_name(other) == "leaky_relu" and _only_user(other) else 0
    if isinstance(slope, float) and slope > 1:
        layer, other = replace(layer, residual_slope=slope), other.all_input_nodes[0]
    # The blocks of diffusers end by dividing by 1, which would take a pass of its own.
    if after and op_name(after) in ("div", "mul") and after.args == (node, 1) and not after.kwargs:
        node = after
    return match._replace(layer=layer, operands=[*match.operands, other], output=node)


def _extend_with_shuffle(match: LayerMatch) -> LayerMatch:
    node, layer = _only_user(match.output), match.layer
    is_plain = len(layer.stride) == 2 and not layer.has_residual
    if not (is_plain and node and op_name(node) == "pixel_shuffle"):
        return match
    return match._replace(layer=replace(layer, shuffle=node.args[1]), output=node)


def _extend_with_activation(match: LayerMatch) -> LayerMatch:
    node = _only_user(match.output)
    if not (node and _is_activation(node)):
        return match
    return match._replace(layer=replace(match.layer, activation=_activation_of(node)), output=node)


def _with_its_norm(match: LayerMatch) -> LayerMatch:
    is_read = any(user.target is CHANNEL_MOMENTS for user in match.output.users)
    feeds_norm = is_read and match.layer.shuffle == 1
    return match._replace(layer=replace(match.layer, feeds_norm=feeds_norm))


def _extend_with_input_activation(match: LayerMatch, outputs: set[Node]) -> LayerMatch:
    """Takes only an activation of another layer's output. After any other op, Inductor fuses it."""
    node, *residual = match.operands
    if node in outputs or not _is_activation(node):
        return match
    source = node.all_input_nodes[0]
    if source not in outputs or not _only_feeds_layers(node):
        return match
    layer = replace(match.layer, input_activation=_activation_of(node))
    return match._replace(layer=layer, operands=[source, *residual])


def _extend_with_parts(match: LayerMatch) -> LayerMatch:
    parts = _parts_of(match.operands[0])
    if not (1 < len(parts) <= _MAX_PARTS and _only_feeds_layers(match.operands[0])):
        return match
    channels = tuple(it.meta["val"].size(1) for it in parts)
    if not all(type(it) is int and it for it in channels):
        return match
    return match._replace(layer=replace(match.layer, input_parts=channels), parts=parts)


def _activation_of(node: Node) -> tuple[Any, ...]:
    return getattr(torch.ops.aten, f"{op_name(node)}_"), node.args[1:], node.kwargs


def _is_activation(node: Node) -> bool:
    """It must map 0 to 0, so that pixels and channels which were added as padding stay zero."""
    if op_name(node) not in ACTIVATIONS or len(node.all_input_nodes) > 1:
        return False
    op, args, keywords = _activation_of(node)
    return not op(torch.zeros(()), *args, **keywords)


def _joins_channels(node: Node) -> bool:
    if op_name(node) != "cat":
        return False
    y, axis = node.meta["val"], (*node.args, 0)[1]
    parts = (it.meta["val"] for it in node.all_input_nodes)
    return axis in (1, 1 - y.dim()) and all((x.dim(), x.dtype) == (y.dim(), y.dtype) for x in parts)


def _parts_of(node: Any) -> list[Node]:
    if not _joins_channels(node):
        return [node]
    return [it for part in node.args[0] for it in _parts_of(part)]


def _only_feeds_layers(node: Node) -> bool:
    """Returns whether only convolutions read a tensor, by itself or in a concatenation."""
    return all(
        user.target in CONVOLUTION_OPS or (_joins_channels(user) and _only_feeds_layers(user))
        for user in node.users
    )
