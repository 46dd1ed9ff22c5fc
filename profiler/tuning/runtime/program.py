"""Runs calls under the plan of one example: through Dynamo, or with its layers' rewrites alone."""

import builtins
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from threading import local
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from profiler.errors import summarise
from profiler.torch_compat import has_global_hooks, never_compiled
from profiler.torch_compat.dynamo import TensorChanged, with_dynamo
from profiler.tuning.copies import outside_hooks
from profiler.tuning.layer import restride
from profiler.tuning.plan import ExamplePlan
from profiler.tuning.runtime.any_size import AnySizeConvolutions
from profiler.tuning.runtime.any_size_pass import AnySizeRegion
from profiler.tuning.runtime.convolutions import PlannedConvolutions
from profiler.tuning.runtime.cuda_graphs import Graphed
from profiler.tuning.runtime.regions import Function, Region
from profiler.tuning.runtime.replayed_weights import ReplayedWeights
from profiler.tuning.sites import Operand, intercepting
from profiler.workload.building import tensors_in

OnFallback = Callable[[str, str], None]  # This is told how a call ran, and why.

MAX_COMPILING_CALLS = 5


def _enter(function: Any, instead: Any, module: Any, args: Any, keywords: Any) -> Any:
    """Dynamo starts here. If it leaves this frame as it is, the call still gets its rewrites."""
    if torch.compiler.is_dynamo_compiling():
        return function(module, *args, **keywords)
    return instead(function, module, args, keywords)


class Tracer:
    """What Dynamo has made of a model. The programs of one search share it."""

    def __init__(self, any_size: bool = False) -> None:
        self._any_size = any_size
        self.regions: list[Region] = []
        self.runs = Counter[Any]()  # These are the regions that ran in the last call.
        self.compiling_calls = 0
        self.gave_up = ""  # This says why a frame inside the model could not be compiled.
        self._call = local()
        self._compiled: Function | None = None
        self._uncompiled = never_compiled(self._run_uncompiled)

    def __call__(self, program: "Program", function: Function, module: Any, *call: Any) -> Any:
        """Returns `function(module, *args, **keywords)`."""
        state = self._call
        state.program, state.module, state.compiles, state.refusal = program, module, False, ""
        self.runs.clear()
        try:
            self._compiled = self._compiled or self._entry(quick_guards=True)
            return self._compiled(function, self._uncompiled, module, *call)
        except TensorChanged:
            self._compiled = self._entry(quick_guards=False)
            return self._compiled(function, self._uncompiled, module, *call)
        finally:
            # That frame ran without its rewrites, so later calls keep away from Dynamo.
            self.gave_up, state.program, state.module = self.gave_up or state.refusal, None, None

    def release(self, keep: ExamplePlan | None = None) -> None:
        """Frees what was compiled. Dynamo keeps the regions while the model's code lives."""
        kept = keep and (keep.sites, keep.blocks)
        for region in self.regions:
            region.compiled = {key: it for key, it in region.compiled.items() if key[:2] == kept}

    def _entry(self, quick_guards: bool) -> Function:
        # With a code object of its own, Dynamo looks through no other model's guards.
        entry = FunctionType(
            _enter.__code__.replace(), {"__builtins__": vars(builtins), "torch": torch}
        )
        return with_dynamo(
            entry, self._backend, self._may_compile, self._refuse, quick_guards, self._any_size
        )

    def _backend(self, graph: GraphModule, examples: Sequence[Any]) -> Function:
        region: Function
        if self._any_size:
            region = AnySizeRegion(graph, examples, self._call.program)
        else:
            self.regions.append(region := Region(graph, lambda: self._call.program))

        def run(*inputs: Any) -> Any:
            self.runs[region] += 1
            return region(*inputs)

        return run

    def _may_compile(self) -> bool:
        state = self._call
        if not state.compiles:
            # Hooks on the outermost module run outside the plan.
            if any(module is not state.module for module, _, _ in outside_hooks(state.module)):
                state.refusal = "a hook is registered on a module inside it"
            elif self.compiling_calls >= MAX_COMPILING_CALLS:
                state.refusal = "a value that it reads keeps changing"
            else:
                state.compiles, self.compiling_calls = True, self.compiling_calls + 1
        return bool(state.compiles)

    def _refuse(self, error: Exception) -> None:
        self._call.refusal = f"tracing failed: {summarise(error)}"

    def _run_uncompiled(self, function: Function, module: Any, args: Any, keywords: Any) -> Any:
        state = self._call
        why, state.refusal = state.refusal or "Dynamo cannot trace it", ""
        result = state.program.uncompiled(function, module, *args, **keywords)
        state.program.fall_back("uncompiled", why)  # If the input was at fault, that has raised.
        return result


class Program:
    """One example's plan, and what has been built from it. It serves any copy of the model.

    With `any_size`, the plan is for the sizes that are no example's.
    """

    def __init__(
        self,
        plan: ExamplePlan,
        training: bool,
        fall_back: OnFallback,
        tracer: Tracer | None = None,
        any_size: bool = False,
    ) -> None:
        self.plan, self.training, self.on_fallback = plan, training, fall_back
        self.tracer = tracer or Tracer(any_size)
        self.may_capture = False
        self.built: dict[object, Function] = {}
        self.graphed: list[Graphed] = []
        self.replayed: list[ReplayedWeights] = []
        kind = AnySizeConvolutions if any_size else PlannedConvolutions
        self._convolutions = kind(plan, in_graph=False)

    def __call__(
        self, function: Function, module: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """Returns `function(module, *args, **keywords)`."""
        if self.plan.call_rewrites:
            # Dynamo has no guard for these hooks.
            why = (
                "a hook is registered for all modules"
                if has_global_hooks()
                else self.tracer.gave_up
            )
            if not why:
                return self._laid_out(self.tracer(self, function, module, args, keywords))
            self.fall_back("uncompiled", why)
        return self.uncompiled(function, module, *args, **keywords)

    def uncompiled(self, fn: Function, /, *args: Any, **keywords: Any) -> Any:
        """Calls a function with the layers' rewrites alone."""
        if not self._convolutions:
            return fn(*args, **keywords)
        scripted = bool(args) and isinstance(args[0], torch.jit.ScriptModule)
        with intercepting(self._convolutions.find, scripted):
            return fn(*args, **keywords)

    def _laid_out(self, result: Any) -> Any:
        for index, shape, strides in self.plan.output_layouts:
            for y in tensors_in(result)[index : index + 1]:
                if y.requires_grad or [n == 1 for n in y.shape] != [n == 1 for n in shape]:
                    continue
                in_order = Operand(shape, strides).with_its_order(y)
                # This reaches it in any container.
                y.data = restride(in_order, strides) if y.shape == shape else in_order
        return result

    def fall_back(self, how: str, why: str) -> None:
        """Notes that a call runs in a slower way than the plan says."""
        self.on_fallback(how, why)

    def release_graphs(self) -> None:
        """Frees the CUDA graphs' memory."""
        for each in self.graphed:
            each.graphs.clear()
        for weights in self.replayed:
            weights.graphs.clear()
