"""Runs a module's forward pass under one plan, so that its backward pass follows the plan too."""

import builtins
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from profiler.tuning.rewrites.cuda_graph import on_one_card
from profiler.tuning.runtime.dispatch import first_line
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.rewrite import call_rewrite
from profiler.tuning.runtime.torch_private import dynamo_for_training
from profiler.tuning.training_runtime.backward_hooks import hook_backward_pass
from profiler.tuning.training_runtime.compiling import compile_step_graph
from profiler.tuning.training_runtime.convolutions import Intercepting, PlannedConvolutions
from profiler.tuning.training_runtime.dependencies import dependencies_in
from profiler.tuning.training_runtime.graphing import Graphed
from profiler.tuning.training_runtime.parts import compile_in_parts


@call_rewrite(applies=lambda tensors: True, compiles=True)
def compile_step(source: tuple[GraphModule, PlannedConvolutions], examples: list[Tensor]) -> Any:
    """Compiles both passes with Inductor, in channels last. With no layers, this is the recipe."""
    return compile_step_graph(source[0], examples, source[1])


@call_rewrite(applies=on_one_card)
def graph_step(fn: Any, examples: list[Tensor]) -> Any:
    """Launches each compiled pass as one CUDA graph."""
    return Graphed(fn)


def _call_module(module: Any, /, *args: Any, **keywords: Any) -> Any:
    return module(*args, **keywords)


class StepProgram:
    """One plan for a training step. It holds no weights, so it serves any copy of the module."""

    def __init__(self, plan: Plan, may_fall_back: bool = True) -> None:
        self.plan = plan  # Adding or removing `graph_step` here takes effect at once.
        self.graphed: list[Graphed] = []  # There is one for each graph that has been compiled.
        self.may_fall_back = may_fall_back  # A failure to compile is then only a warning.
        self._convolutions = PlannedConvolutions(plan)
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, module: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Returns what the module returns."""
        if compile_step not in self.plan.call_rewrites:
            return self.uncompiled(module, args, keywords)
        if self._compiled is None:
            # Dynamo limits how often it compiles one code object, so each program has its own.
            frame = FunctionType(_call_module.__code__.replace(), {"__builtins__": vars(builtins)})
            self._compiled = torch.compile(frame, backend=self._compile, dynamic=False)
        with dynamo_for_training():
            return self._compiled(module, *args, **keywords)

    def uncompiled(self, module: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Calls the module with the layers' rewrites alone."""
        if not any(self.plan.layers.values()):
            return module(*args, **keywords)
        with Intercepting(self._convolutions.find):
            return module(*args, **keywords)

    def release_graphs(self, for_good_reason: bool = False) -> None:
        """Frees the CUDA graphs' memory. A later call captures them again."""
        for each in self.graphed:
            each.release(for_good_reason)

    def _compile(self, graph: GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        return compile_in_parts(graph, examples, self._compile_part)

    def _compile_part(self, graph: GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        inputs_of_outputs = dependencies_in(graph.graph).inputs_of_outputs()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="torch")
                fn = compile_step((graph, self._convolutions), examples)
        except Exception as error:
            if not self.may_fall_back:
                raise
            message = f"The tuned module runs uncompiled. Compiling failed: {first_line(error)}"
            warnings.warn(message, stacklevel=2)
            return graph.forward
        graphed: Any = graph_step(fn, examples)
        self.graphed.append(graphed)
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in examples)

        def run(*inputs: Any) -> Any:
            use_graphs = (
                on_gpu and graph_step in self.plan.call_rewrites and torch.is_grad_enabled()
            )
            outputs = (graphed if use_graphs else fn)(*inputs)
            hook_backward_pass(inputs, outputs, inputs_of_outputs)
            return outputs

        return run
