"""Compiles a graph from Dynamo whose sizes are symbols.

That must be done at once, while Dynamo can still take the guards that Inductor adds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from profiler.torch_compat import autocast_disabled, convolutions_allow_tf32
from profiler.torch_compat.inductor import compile_for_training, library_gradients
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.any_size import AnySizeConvolutions, replace_convolutions
from profiler.tuning.runtime.backward_hooks import with_backward_hooks
from profiler.tuning.runtime.blocks import count_blocks, replace_blocks
from profiler.tuning.runtime.choosing import in_clean_state, usable_steps
from profiler.tuning.runtime.inference_pass import AtenGraph, RewrittenGraph
from profiler.tuning.runtime.nodes import copy_of_graph, needs_gradient
from profiler.tuning.runtime.parts import compile_in_parts, needs_cutting
from profiler.tuning.runtime.recomputing import WrittenGraph
from profiler.tuning.runtime.regions import Function, Setting, building, inductor_settings


class AnySizeRegion:
    """Computes what a graph does, at every size that its guards allow."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any], setting: Setting) -> None:
        self.as_written, self.blocks = copy_of_graph(graph), count_blocks(graph)
        self.aten_graph: GraphModule | None = None  # Inference has this, with its blocks replaced.
        self._plan, self._uncompiled = (
            setting.plan,
            partial(setting.uncompiled, self.as_written.forward),
        )
        tensors = filter(torch.is_tensor, examples)
        compiles_step = setting.training and "inductor" in setting.plan.call_rewrites
        self._replayed = setting.replayed
        self._tf32 = convolutions_allow_tf32()
        self._compiled: Function = self._uncompiled
        if not all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors):
            return
        if not needs_gradient(graph):
            with building(), torch.inference_mode(False), torch.no_grad():
                self._compiled = self._compile_inference(graph, examples)
        elif compiles_step and not (
            needs_cutting(graph) or WrittenGraph(graph).changes_an_activation
        ):
            compiler = partial(self._compile_step, examples)
            self._compiled = compile_in_parts(graph, [*examples], compiler)

    def __call__(self, *inputs: Any) -> Any:
        """Returns the graph's outputs."""
        # Dynamo has no guard for this flag, which is built into the generated kernels.
        is_same = convolutions_allow_tf32() == self._tf32
        return (self._compiled if is_same else self._uncompiled)(*inputs)

    def _compile_inference(self, graph: GraphModule, examples: Sequence[Any]) -> Function:
        source, settings = replace_blocks(graph, self._plan.blocks), inductor_settings()
        aten_graph, call = AtenGraph.of(source, examples, lambda _: rewritten)
        self.aten_graph = aten_graph
        steps_for = partial(usable_steps, self._plan, pass_=Pass.OUTPUT, in_graph=True)
        rewritten = in_clean_state(torch.no_grad()(lambda: RewrittenGraph(aten_graph, steps_for)))
        if "inductor" in self._plan.call_rewrites:
            prepared = in_clean_state(
                torch.no_grad()(lambda: rewritten.compile_weights(**settings))
            )
            with autocast_disabled():  # The graph has its casts already.
                rewritten.compile_for_symbols(prepared, **settings)
            self._replayed += filter(None, [rewritten.replay_weights()])
        return call

    def _compile_step(self, examples: Sequence[Any], part: GraphModule, _: object) -> Function:
        written = WrittenGraph(copy_of_graph(part))
        convolutions = AnySizeConvolutions(self._plan, in_graph=True)
        replace_convolutions(replace_blocks(part, self._plan.blocks), convolutions)
        with building(), library_gradients():
            settings = inductor_settings()
            compiled = compile_for_training(part, examples, layout_optimization=False, **settings)
        return with_backward_hooks(compiled, written)
