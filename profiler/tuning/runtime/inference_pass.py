"""Applies a plan to a graph of ATen ops that needs no gradient, with Inductor after it or not."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from profiler.torch_compat import make_fx
from profiler.torch_compat.dynamo import trace_with_symbols, with_aten_graph
from profiler.torch_compat.inductor import compile_for_inference
from profiler.tuning.kernels.custom_ops import custom_op
from profiler.tuning.layer import Layer, restride
from profiler.tuning.rewrite import Steps
from profiler.tuning.runtime.host_time import with_less_host_time
from profiler.tuning.runtime.matching import find_layers, zeros_like
from profiler.tuning.runtime.nodes import op_name
from profiler.tuning.runtime.origins import Retracing
from profiler.tuning.runtime.pinning import pin_layouts
from profiler.tuning.runtime.replayed_weights import ReplayedWeights
from profiler.tuning.runtime.rewiring import rewire
from profiler.tuning.runtime.weights import PreparedWeights

_FUSED_OPS = ("cudnn_convolution_relu", "cudnn_convolution_add_relu")
# A model has hundreds of small kernels for its weights. These settings join them into a few, which
# needs them to be flat.
_COMBINING = {
    "combo_kernels": True,
    "combo_kernels_autotune": 0,
    "triton.max_tiles": 1,
    "triton.coalesce_tiling_analysis": False,
}


class AtenGraph(NamedTuple):
    """A graph of ATen ops, and a function like Dynamo's graph that runs what is built from it."""

    graph: GraphModule
    call: Callable[..., Any]

    @classmethod
    def of(
        cls,
        source: GraphModule,
        examples: Sequence[Any],
        built_from: Callable[[GraphModule], Callable[..., Any]],
    ) -> "AtenGraph":
        """Traces a graph from Dynamo. `built_from` is asked in each call, and not before."""
        found: list[GraphModule] = []

        def keep(graph: GraphModule) -> Callable[..., Any]:
            found.append(graph)
            if not any(op_name(node) == "with_effects" for node in graph.graph.nodes):
                return lambda *inputs: built_from(graph)(*inputs)
            # The graph's first inputs only order its side effects. They arrive as None.
            token = torch.empty(0)
            return lambda *inputs: built_from(graph)(*(token if x is None else x for x in inputs))

        call = with_aten_graph(source, examples, keep)
        return cls(found[0], call)


class RewrittenGraph:
    """Prepares the weights, and then runs the graph with its rewritten layers.

    The graph's sizes may be symbols, if each of its steps takes any size.
    """

    def __init__(self, source: GraphModule, steps_for: Callable[[Layer], Steps]) -> None:
        matches = [(match, steps_for(match.layer)) for match in find_layers(source)]
        self._weights = PreparedWeights(source, [it for it in matches if it[1]])
        self._inputs = [node.meta["val"] for node in source.graph.find_nodes(op="placeholder")]
        self.weight_positions = self._weights.input_positions
        self.graph = rewire(source, self._weights)
        # Inductor checks each input on every call, even a weight that only the other part reads.
        inputs = self.graph.graph.find_nodes(op="placeholder")[self._weights.count :]
        unread = {at for at in self.weight_positions if not inputs[at].users}
        self._read_positions = [at for at in range(len(inputs)) if at not in unread]
        for at in unread:
            self.graph.graph.erase_node(inputs[at])
        self.graph.recompile()
        self.weights_graph = with_less_host_time(self._weights.graph)
        self._prepare: Callable[..., Any] = self.weights_graph.forward
        self._run: Callable[..., Any] = self.graph.forward

    def __call__(self, *inputs: Any) -> Any:
        """Returns what the source does."""
        return self._run(*self.prepared(inputs), *self.read(inputs))

    def read(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns those of the source's inputs that `graph` takes."""
        return [inputs[at] for at in self._read_positions]

    def prepared(self, inputs: Sequence[Any]) -> Any:
        """Returns the prepared weights, which are the first arguments of `graph`."""
        return self._prepare(*[inputs[at] for at in self.weight_positions])

    def weights_call(self) -> Callable[[], object] | None:
        """Returns a call that prepares weights of zero, unless that takes no work."""
        has_work = _does_work(self._weights.graph)
        return partial(self._prepare, *self._zero_weights()) if has_work else None

    def compile(self, **settings: object) -> None:
        """Compiles both parts for fixed sizes, so that norms, activations and copies are fused."""
        prepared = self.compile_weights(**settings)
        examples = [*prepared, *map(zeros_like, self.read(self._inputs))]
        self._run = _compiled(make_fx(self._retraced, "fake")(*examples), examples, settings)

    def compile_weights(self, **settings: object) -> Sequence[Tensor]:
        """Compiles the part that prepares the weights, and returns what it makes of zeros."""
        weights = self._zero_weights()
        if _does_work(self._weights.graph):
            settings |= _COMBINING if any(x.is_cuda for x in weights) else {}
            # Dynamo has checked the weights' sizes already.
            settings |= {"layout_optimization": False, "size_asserts": False}
            self._prepare = compile_for_inference(self._weights.graph, weights, **settings)
        prepared: Sequence[Tensor] = self._prepare(*weights)
        return prepared

    def replay_weights(self) -> ReplayedWeights | None:
        """Has a CUDA graph prepare the weights, if that takes work and all are on one card."""
        devices = {self._inputs[at].device for at in self.weight_positions}
        if [it.type for it in devices] != ["cuda"] or not _does_work(self._weights.graph):
            return None
        self._prepare = replayed = ReplayedWeights(self._prepare)
        return replayed

    def compile_for_symbols(self, prepared: Sequence[Tensor], **settings: object) -> None:
        """Compiles the other part, while Dynamo can still take the guards that Inductor adds."""
        graph, examples = trace_with_symbols(self._retraced, prepared, self.read(self._inputs))
        self._run = _compiled(graph, examples, settings)

    def _zero_weights(self) -> list[Tensor]:
        return [zeros_like(self._inputs[at]) for at in self.weight_positions]

    def _retraced(self, *values: Any) -> Any:
        return Retracing(self.graph).run(*values)


def _compiled(
    graph: GraphModule, examples: Sequence[Any], settings: dict[str, object]
) -> Callable[..., Any]:
    _replace_fused_ops(graph)
    pin_layouts(graph.graph)
    graph.recompile()
    # The plan has chosen the layouts.
    return compile_for_inference(graph, examples, **settings, layout_optimization=False)


def _does_work(graph: GraphModule) -> bool:
    ops = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    return not all(getattr(op, "is_view", False) for op in ops)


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
