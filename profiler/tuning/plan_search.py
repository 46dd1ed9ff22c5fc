"""Builds, checks and times whole plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from math import inf
from typing import Any, NamedTuple

import torch

from profiler.measure.timing import time_single_call
from profiler.runs.tuning import Try
from profiler.tuning.call_check import CallCheck
from profiler.tuning.layer_group import LayerGroup
from profiler.tuning.proposals import LayerSteps
from profiler.tuning.rewrites import CALL_REWRITES
from profiler.tuning.rewrites.recipe import recipe
from profiler.tuning.runtime.capture import Captured, op_name
from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.program import Program, apply_call_rewrites, build_function
from profiler.tuning.runtime.rewrite import CallRewrite, FlatFunction
from profiler.tuning.search_log import SearchLog, WrongResult
from profiler.tuning.timing import MIN_GAIN, quick_seconds
from profiler.workload.passes import Call
from profiler.workload.scenario import Workload

AS_WRITTEN = "layers as written"

# A host's speed drifts between runs. A call that spends this share of its time launching kernels
# must therefore be faster by this factor than one that does not.
_HOST_BOUND_SHARE, _HOST_BOUND_PENALTY = 0.6, 1.15
_REWRITE_PENALTY = 1.01  # A rewrite of the whole call must gain this much. A compiler, `MIN_GAIN`.
COMPILE_LIMIT_S = 900


class Choice(NamedTuple):
    """A set of rewrites for the layers, by its name, and the rewrites of the whole call."""

    layers_name: str
    call_rewrites: tuple[CallRewrite, ...]

    @property
    def compilers(self) -> tuple[CallRewrite, ...]:
        """The rewrites that are slow to apply. They come before the others."""
        return tuple(rewrite for rewrite in self.call_rewrites if rewrite.compiles)


class _Compiled(NamedTuple):
    fn: FlatFunction
    seconds: float
    gpu_bytes: int  # It keeps this much on the card.


@dataclass
class PlanSearch:
    """Tries whole plans for one example. Each plan is compiled at most once."""

    log: SearchLog
    workload: Workload
    device: torch.device
    captured: Captured
    groups: Sequence[LayerGroup]
    check: CallCheck
    call_s: float
    time_limit_s: float
    layers: dict[str, LayerSteps] = field(default_factory=lambda: {AS_WRITTEN: {}})
    results: dict[Choice, Try] = field(default_factory=dict)  # The tries that ran and are right.
    compiled: dict[Choice, _Compiled] = field(default_factory=dict)
    _host_bound: set[Choice] = field(default_factory=set)

    def add(self, name: str, layers: LayerSteps) -> str:
        """Gives these layers a name, and returns it. Layers that are known already keep theirs."""
        for known, others in self.layers.items():
            if others == layers or not any([*others.values(), *layers.values()]):
                return known
        self.layers[name] = layers
        return name

    def choice(self, layers_name: str, *compilers: CallRewrite) -> Choice:
        """Returns these layers with every quick rewrite of the whole call that applies to them."""
        steps_of = [(it, self.layers[layers_name].get(it.layer.key, ())) for it in self.groups]
        nodes = self.captured.graph.graph.nodes
        convolutions = sum("convolution" in op_name(node) for node in nodes)
        convolutions -= sum(len(it.matches) for it, steps in steps_of if it.is_replaced(steps))
        autotune = convolutions > 0 and all(it.can_autotune(steps) for it, steps in steps_of)
        tensors = self.captured.tensors
        quick = [
            rewrite
            for rewrite in CALL_REWRITES
            if not rewrite.compiles and rewrite.applies(tensors)
            if autotune or not rewrite.autotunes
        ]
        return Choice(layers_name, (*compilers, *quick))

    def recipe_choice(self) -> Choice:
        """Returns the expert's recipe, which leaves cuDNN's autotuner off."""
        rewrites = self.choice(AS_WRITTEN, recipe).call_rewrites
        return Choice(AS_WRITTEN, tuple(each for each in rewrites if not each.autotunes))

    def plan(self, choice: Choice) -> Plan:
        """Returns the plan that a choice stands for."""
        shapes = [tuple(x.shape) for x in self.captured.examples]
        return Plan(self.layers[choice.layers_name], choice.call_rewrites, shapes)

    def run_try(self, choice: Choice, fits: bool | None = None) -> Try | None:
        """Tries a choice if it fits the budget. Unless `fits` says, that is estimated."""
        if self.plan(choice).changes_nothing:
            return None
        if fits is None:
            fits = self.log.has_time(4 * self.expected_s(choice), share=1)

        def measure(record: Try) -> None:
            program = self.build(choice)
            record.relative_error = self.check.error(self.as_module(program))
            call = self.call_of(program)
            if [y.stride() for y in tensors_of(call())] != self.captured.output_strides:
                raise WrongResult("its outputs have another layout")
            seconds = quick_seconds(call, self.device)
            record.time_us = 1e6 * seconds
            on_gpu = self.device.type == "cuda"
            if on_gpu and time_single_call(call, self.device).host_s > _HOST_BOUND_SHARE * seconds:
                self._host_bound.add(choice)

        names = [choice.layers_name, *(rewrite.name for rewrite in choice.call_rewrites)]
        limit_s = self.time_limit_s + (COMPILE_LIMIT_S if choice.compilers else 0)
        record = self.log.run_try(None, names, measure, limit_s, fits)
        if record and record.outcome == "slower":
            self.results[choice] = record
        return record

    def try_with_fewer(self, choice: Choice) -> None:
        """Tries a choice without each subset of its quick rewrites."""
        quick = choice.call_rewrites[len(choice.compilers) :]
        for count in reversed(range(len(quick))):
            for fewer in combinations(quick, count):
                self.run_try(choice._replace(call_rewrites=(*choice.compilers, *fewer)))

    def ranked(self) -> list[Choice]:
        """Returns the right choices, the best first. Each call rewrite must earn its place."""

        def cost(choice: Choice) -> float:
            penalty = _REWRITE_PENALTY ** len(choice.call_rewrites)
            penalty *= MIN_GAIN / _REWRITE_PENALTY if choice.compilers else 1
            if choice in self._host_bound:
                penalty *= _HOST_BOUND_PENALTY
            return (self.results[choice].time_us or inf) * penalty

        return sorted(self.results, key=cost)

    def expected_s(self, choice: Choice) -> float:
        """Estimates a call's time from the original's, less what the layers' tries saved."""
        saved_us = 0.0
        for group in self.groups:
            steps = self.layers[choice.layers_name].get(group.layer.key, ())
            if steps in group.results:
                saved_us += group.cost_us((), True) - group.cost_us(steps, True)
        return max(self.call_s - 1e-6 * saved_us, 0)

    def build(self, choice: Choice) -> Program:
        """Returns the program of a choice."""
        plan, core = self.plan(choice), choice._replace(call_rewrites=choice.compilers)
        if not choice.compilers:
            return Program(self.captured, build_function(self.captured, plan), plan)
        if core not in self.compiled:
            start_s, start_bytes = self.log.elapsed_s, self._allocated_bytes()
            fn = build_function(self.captured, self.plan(core))
            fn(*self.captured.examples)  # The first call picks each generated kernel's settings.
            held_bytes = self._allocated_bytes() - start_bytes
            self.compiled[core] = _Compiled(fn, self.log.elapsed_s - start_s, held_bytes)
        quick = choice.call_rewrites[len(choice.compilers) :]
        fn = apply_call_rewrites(self.compiled[core].fn, quick, self.captured.examples)
        return Program(self.captured, fn, plan)

    def compiled_part(self, choice: Choice) -> _Compiled | None:
        """Returns what was compiled for a choice, if anything was in this process."""
        return self.compiled.get(choice._replace(call_rewrites=choice.compilers))

    def call_of(self, program: Program) -> Call:
        """Returns a function of no arguments that runs the program on the example."""
        return partial(program, *tensors_of(tuple(self.workload.inputs)))

    @staticmethod
    def as_module(program: Program) -> Callable[..., Any]:
        """Returns a function that takes the inputs as the original does."""
        return lambda *args, **keywords: program(*tensors_of((args, keywords)))

    def _allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
