"""Compiling with Inductor is exact for any call. It fuses everything between the convolutions.

The weights are inputs of the compiled graph, so other weights find it in Inductor's cache.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from profiler.tuning.runtime.capture import op_name
from profiler.tuning.runtime.custom_ops import custom_op
from profiler.tuning.runtime.flattening import restride
from profiler.tuning.runtime.origins import Retracing
from profiler.tuning.runtime.rewrite import FlatFunction, call_rewrite
from profiler.tuning.runtime.torch_private import compile_with_inductor, inductor_settings, make_fx

# The plan has chosen the layouts, and it brings its own CUDA graph.
_SETTINGS = {"layout_optimization": False, "freezing": False, "triton.cudagraphs": False}
_FUSED_OPS = ("cudnn_convolution_relu", "cudnn_convolution_add_relu")


def _run_fused_op(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    bias: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_shape: Sequence[int],
    output_strides: Sequence[int],
) -> Tensor:
    arguments = bias, stride, padding, dilation, groups
    if residual is None:
        y = torch.cudnn_convolution_relu(x, weight, *arguments)
    else:
        y = torch.cudnn_convolution_add_relu(x, weight, residual, 1, *arguments)
    return restride(y, tuple(output_strides))


def _fused_op() -> Any:
    """Returns cuDNN's fused ops as a custom op, since the compiler cannot infer their shapes."""
    schema = torch.library.infer_schema(_run_fused_op, mutates_args=())
    return custom_op(
        "cudnn_fused", schema, _run_fused_op, lambda x, *args: x.new_empty_strided(*args[-2:])
    )


def _replace_fused_ops(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if op_name(node) in _FUSED_OPS:
            x, weight, *others = node.args
            residual, y = others[0] if "add" in op_name(node) else None, node.meta["val"]
            node.target = _fused_op()
            node.args = (x, weight, residual, *others[-5:], [*y.shape], [*y.stride()])


def _lift_constants(graph: GraphModule) -> list[Tensor]:
    """Makes each constant a further input of the graph, and returns their values."""
    inputs, constants = dict[object, Node](), []
    last_input = graph.graph.find_nodes(op="placeholder")[-1]
    for node in graph.graph.find_nodes(op="get_attr"):
        if node.target not in inputs:
            with graph.graph.inserting_after(last_input):
                inputs[node.target] = last_input = graph.graph.placeholder(f"weight_{len(inputs)}")
            constants.append(getattr(graph, node.target))
        node.replace_all_uses_with(inputs[node.target])
        graph.graph.erase_node(node)
    return constants


@call_rewrite(applies=lambda tensors: True, compiles=True)
def inductor(fn: FlatFunction, examples: list[Tensor]) -> FlatFunction:
    """Compiles the rewritten graph, so that norms, activations and conversions are fused."""
    source = getattr(fn, "__self__", None)
    run = Retracing(source).run if isinstance(source, GraphModule) else fn
    graph = make_fx(lambda *inputs: run(*inputs))(*examples)
    _replace_fused_ops(graph)
    constants = _lift_constants(graph)
    with inductor_settings(**_SETTINGS), warnings.catch_warnings(action="ignore"):
        compiled = compile_with_inductor(GraphModule({}, graph.graph), [*examples, *constants])
    return lambda *inputs: [*compiled(*inputs, *constants)]
