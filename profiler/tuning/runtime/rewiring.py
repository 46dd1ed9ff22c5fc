"""Rebuilds a graph around rewritten layers, and converts a tensor only where that is needed."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from profiler.torch_compat import example_sizes
from profiler.tuning.kernels.channel_sums import moments_of_sums
from profiler.tuning.layer import Layer, TensorTransform, restride, to_channels_last, unchanged
from profiler.tuning.rewrites.neighbours import split_channels
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.moments import CHANNEL_MOMENTS, channel_moments
from profiler.tuning.runtime.nodes import has_fixed_sizes, op_name
from profiler.tuning.runtime.origins import inherit_origin
from profiler.tuning.runtime.weights import PreparedWeights
from profiler.tuning.sites import Operand

# These ops accept any layout, as pointwise ops do. Others get the strides they were traced with.
_ANY_LAYOUT = re.compile(
    r".*_pool.d.*|upsample.*|.*_pad(_nd|.d)|cat|mean|pixel_shuffle|getitem|_to_copy|permute"
)
_CHANNELS_LAST = TensorTransform(to_channels_last, unchanged)


def rewire(source: GraphModule, weights: PreparedWeights) -> GraphModule:
    """Returns a graph whose inputs are the prepared weights, and then the source's own."""
    graph, planned = Graph(), {match.output: match for match in weights.matches}
    prepared = [graph.placeholder(f"prepared_{index}") for index in range(weights.count)]
    # For each old node, these are its new nodes, by the transforms that have been applied to them.
    # The first entry is the one that was computed. The others were converted from it.
    versions: dict[Node, dict[tuple[TensorTransform, ...], Node]] = {}
    sums_of: dict[Node, Node] = {}  # These are the sums that a kernel has taken of an old node.

    read_in_channels_last = {
        match.operands[0]
        for match in weights.matches
        if _CHANNELS_LAST in weights.of(match).layer.transforms.inputs[:1]
    }

    def transformed(node: Node, wanted: tuple[TensorTransform, ...] = ()) -> Node:
        if wanted not in versions[node]:
            computed = next(iter(versions[node]))
            if computed[: len(wanted)] == wanted:  # Undo one transform that is not wanted.
                transform = computed[len(wanted)]
                fn, operand = transform.inverse, transformed(node, computed[: len(wanted) + 1])
            else:
                transform = wanted[-1]
                fn, operand = transform.forward, transformed(node, wanted[:-1])
            versions[node][wanted] = graph.call_function(fn, (operand, *transform.args))
        return versions[node][wanted]

    def with_traced_strides(node: Node) -> Node:
        """Even torch's own kernels may choose another layout than tracing did."""
        value: Any = node.meta.get("val")
        is_result = node.op == "call_function" and isinstance(value, Tensor)
        if not is_result or value.layout != torch.strided or 0 in example_sizes(value.stride()):
            return transformed(node)
        if not has_fixed_sizes(value):
            order = TensorTransform(_in_order_of, unchanged, (Operand.of_example(value),))
            return transformed(node, (order,))
        return transformed(node, (TensorTransform(restride, unchanged, (value.stride(),)),))

    def call_layer(match: LayerMatch) -> None:
        layer, positions, rewrite = weights.of(match)
        (source, *residual), (inputs, outputs) = match.operands, layer.transforms
        if inputs and inputs[-1].forward is split_channels:  # The concatenation is never made.
            x: Any = [transformed(part, inputs[:-1]) for part in match.parts]
        else:
            x = transformed(source, inputs)
        operands = x, *(transformed(it, outputs) for it in residual)
        tensors = [prepared[at] for at in positions] or [*map(with_traced_strides, match.weights)]
        node = graph.call_function(_as_function(rewrite), (tensors, *operands))
        if layer.has_sums:
            node, sums_of[match.output] = (graph.call_function(getitem, (node, i)) for i in (0, 1))
        versions[match.output] = {outputs: node}

    def moments_of(x: Node) -> Node:
        if x in sums_of:
            return graph.call_function(moments_of_sums, (sums_of[x], tuple(x.meta["val"].shape)))
        return graph.call_function(channel_moments, (transformed(x),))

    for node in source.graph.nodes:
        if match := planned.get(node):
            call_layer(match)
        elif node.target is CHANNEL_MOMENTS:
            versions[node] = {(): moments_of(node.all_input_nodes[0])}
        elif node.op == "output":
            graph.output(map_arg(node.args[0], with_traced_strides))
        else:
            convert: Any = transformed if _takes_any_layout(node) else with_traced_strides
            if node in read_in_channels_last and _is_concatenation(node):
                # Its parts are then written in that layout, so the whole needs no second copy.
                convert = partial(transformed, wanted=(_CHANNELS_LAST,))
            args, keywords = map_arg((node.args, node.kwargs), convert)
            versions[node] = {(): graph.create_node(node.op, _target_of(node), args, keywords)}
        # A layer goes with its convolution, and the outputs' conversions with the first output.
        origin = next(iter(node.all_input_nodes), node) if node.op == "output" else node
        inherit_origin(graph, match.convolution if match else origin)
    graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is _with_effects)
    return GraphModule(source, graph)


def _in_order_of(x: Tensor, like: Operand) -> Tensor:
    return like.with_its_order(x)


def _takes_any_layout(node: Node) -> bool:
    """A view that is returned must share the memory of its base, which may be returned too."""
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags or _is_returned_view(node):
        return False
    return torch.Tag.pointwise in tags or bool(_ANY_LAYOUT.fullmatch(op_name(node)))


def _is_concatenation(node: Node) -> bool:
    """Torch also lets an empty tensor of one dimension be a part."""
    return op_name(node) == "cat" and all(it.meta["val"].dim() > 2 for it in node.all_input_nodes)


def _is_returned_view(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view and any(user.op == "output" or _is_returned_view(user) for user in node.users)


def _target_of(node: Node) -> Any:
    return _with_effects if op_name(node) == "with_effects" else node.target


def _with_effects(token: Tensor, op: Any, *args: Any, **keywords: Mapping[str, Any]) -> Any:
    """Calls an op that may only raise or print. A compiler orders such ops again by itself."""
    result = op(*args, **keywords)
    return token, *(result if isinstance(result, tuple) else [result])


def _as_function(rewrite: Callable[[Sequence[Tensor]], Layer]) -> Callable[..., Any]:
    def rewritten_layer(tensors: Sequence[Tensor], x: Any, residual: Tensor | None = None) -> Any:
        layer = rewrite(tensors)
        return layer.compute(layer, x, residual) if layer.has_sums else layer(x, residual)

    return rewritten_layer
