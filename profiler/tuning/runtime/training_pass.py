"""Compiles a graph from Dynamo for training: in channels last, and with a plan's convolutions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from profiler.torch_compat.inductor import compile_for_training
from profiler.tuning.layer import CHANNELS_LAST_FORMATS, restride, to_channels_last
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.aliasing import keep_aliasing
from profiler.tuning.runtime.convolutions import PlannedConvolution, PlannedConvolutions
from profiler.tuning.runtime.nodes import DRAWS_BY_LAYOUT, example_of, graphs_in, name_of, pinned
from profiler.tuning.sites import (
    CONVOLUTION_FUNCTIONS,
    ConvolutionCall,
    Operand,
    autocast_to,
    split_arguments,
)


def call_in_compiled_step(call: ConvolutionCall) -> ConvolutionCall:
    """Returns a call as a compiled step has it: in channels last, and with its bias fused later."""

    def converted(operand: Operand) -> Operand:
        layout = CHANNELS_LAST_FORMATS.get(len(operand.shape), torch.contiguous_format)
        strides = torch.empty(operand.shape, device="meta", memory_format=layout).stride()
        return Operand(operand.shape, strides)

    return call._replace(x=converted(call.x), weight=converted(call.weight), has_bias=False)


def compile_step_graph(
    graph: GraphModule,
    examples: list[Tensor],
    convolutions: PlannedConvolutions,
    **settings: object,
) -> Callable[..., Any]:
    """Returns a function that computes what the graph does, from the same random numbers."""
    planned = []
    for part in graphs_in(graph):
        keep_aliasing(part.graph)
        planned += [_rewrite_node(node, convolutions) for node in [*part.graph.nodes]]
        part.recompile()
    # Inductor's own choice of layouts would undo a pass's.
    return compile_for_training(graph, examples, layout_optimization=not any(planned), **settings)


def _rewrite_node(node: Node, convolutions: PlannedConvolutions) -> bool:
    """Returns whether the node has become a planned convolution."""
    name = name_of(node)
    with node.graph.inserting_before(node):
        if node.op == "output":
            node.args = map_arg(node.args, _with_traced_strides)
        elif node.op == "call_function" and node.target in CONVOLUTION_FUNCTIONS:
            return _rewrite_convolution(node, convolutions)
        elif node.op == "call_method" and name == "view":
            # In channels last, the same elements may need a copy.
            if not (node.kwargs or isinstance(node.args[-1], torch.dtype)):
                node.target = "reshape"
        elif DRAWS_BY_LAYOUT.fullmatch(name) and node.args:
            node.update_arg(
                0, map_arg(node.args[0], partial(_with_traced_strides, fix=_pinned_with))
            )
    return False


def _pinned_with(x: Tensor, strides: Sequence[int]) -> Tensor:
    return pinned(restride(x, strides))


def _with_traced_strides(node: Node, fix: Callable[..., Tensor] = restride) -> Node:
    value = example_of(node)
    if not isinstance(value, Tensor) or value.dim() < 3 or 0 in value.stride():
        return node
    return node.graph.call_function(fix, (node, value.stride()))


def _call_of(node: Node) -> ConvolutionCall | None:
    """Returns a convolution's call in a compiled step, or None if it has no batch."""
    x, weight, _, settings, named = split_arguments(*node.args, **node.kwargs)
    if example_of(x).dim() != example_of(weight).dim():
        return None
    call = ConvolutionCall.of(
        node.target, example_of(x), example_of(weight), None, *settings, **named
    )
    return call_in_compiled_step(call._replace(dtype=example_of(node).dtype))


def passes_in(graph: GraphModule) -> Iterator[tuple[ConvolutionCall, Pass]]:
    """Yields each pass of a graph's convolutions, as a compiled step has it."""
    for node in (node for part in graphs_in(graph) for node in part.graph.nodes):
        if node.target in CONVOLUTION_FUNCTIONS and (call := _call_of(node)):
            operands = split_arguments(*node.args, **node.kwargs)[:2]
            wanted = True, *(example_of(it).requires_grad for it in operands)
            yield from ((call, name) for name in compress(Pass, wanted))


def _rewrite_convolution(node: Node, convolutions: PlannedConvolutions) -> bool:
    if not (call := _call_of(node)):
        return False
    x, weight, bias, settings, named = split_arguments(*node.args, **node.kwargs)
    if example_of(weight).is_contiguous():
        weight = node.graph.call_function(_with_contiguous_gradient, (weight,))
    if planned := convolutions.find(call):
        node.target, node.args, node.kwargs = (
            _as_function(planned, call.dtype),
            (x, weight, bias),
            {},
        )
    elif example_of(x).dim() in CHANNELS_LAST_FORMATS:
        x, weight = (node.graph.call_function(to_channels_last, (it,)) for it in (x, weight))
        node.args, node.kwargs = (x, weight, bias, *settings), dict(named)
    return planned is not None


def _with_contiguous_gradient(weight: Tensor) -> Tensor:
    """Returns a view of the weight, whose backward pass makes the gradient contiguous.

    Inductor fuses that with the gradient's cast. Otherwise autograd would copy the gradient later.
    """
    return weight.reshape(-1).view(weight.shape)


def _as_function(planned: PlannedConvolution, dtype: torch.dtype) -> Callable[..., Tensor]:
    def planned_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight, bias = autocast_to(dtype, x, weight, bias)
        y = planned(x, weight, None)
        return y if bias is None else y + bias.view(-1, *[1] * (y.dim() - 2))

    return planned_convolution
