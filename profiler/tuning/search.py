"""Tunes one workload: its layers one by one, then whole plans, then a race with the original."""

import gc
from collections.abc import Callable
from itertools import combinations
from math import inf
from typing import Any, NamedTuple

import torch

from profiler.errors import summarise
from profiler.measure.accuracy import tolerance_of
from profiler.measure.collectors.memory import PeakMemory
from profiler.measure.timing import time_single_call
from profiler.runs.records import Environment
from profiler.runs.tuning import Try, Tuning
from profiler.tuning.call_check import CallCheck
from profiler.tuning.candidates import rewrites_in
from profiler.tuning.emitting import emit
from profiler.tuning.layer_group import group_layers
from profiler.tuning.layer_search import LayerSearch, propose_plans
from profiler.tuning.python_state import PythonState
from profiler.tuning.rewrites import CALL_REWRITES
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.runtime.applying import Rewritten, apply_call_rewrites
from profiler.tuning.runtime.capture import tensors_of
from profiler.tuning.runtime.matching import find_layers, op_name
from profiler.tuning.runtime.rewiring import rewire
from profiler.tuning.runtime.rewrite import CallRewrite, Steps
from profiler.tuning.safe_capture import safe_capture
from profiler.tuning.search_log import SearchLog, WrongResult
from profiler.tuning.state_check import find_state
from profiler.tuning.timing import MIN_GAIN, quick_seconds, race
from profiler.workload.building import autocast_context, is_out_of_memory
from profiler.workload.passes import call_of
from profiler.workload.scenario import Skip, Workload

_BASE_BUDGET_S, _BUDGET_PER_LAYER_S, _MAX_DEFAULT_BUDGET_S = 18, 2, 120
# One try may take this many seconds, plus the time of this many calls of the original.
_TRY_LIMIT_S, _TRY_LIMIT_CALLS = 10, 30
_MAX_SLOWDOWN_TO_RACE = 1.5
# A host's speed drifts between runs. A call that spends this share of its time launching kernels
# must therefore be faster by this factor than one that does not.
_HOST_BOUND_SHARE, _HOST_BOUND_PENALTY = 0.6, 1.15
_AS_WRITTEN = "layers as written"


class TuningOutcome(NamedTuple):
    """The fastest function that was found, which is the original if nothing gained."""

    fn: Callable[..., Any]
    record: Tuning
    source: str | None = None  # The text of the emitted file.
    extra_memory_bytes: int = 0  # What `fn` keeps between calls, beyond the original's weights.
    build_time_s: float = 0


class _Choice(NamedTuple):
    plan_name: str
    call_rewrites: tuple[CallRewrite, ...]


def tune_workload(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
) -> TuningOutcome:
    """Runs the search. Raises `Skip`, with the reason, for a workload that cannot be tuned."""
    if workload.pass_:
        raise Skip("tuning is for inference only, and this case runs with autograd on")
    with torch.no_grad():
        try:
            if reason := find_state(workload, device.type == "cuda" and environment.any_tf32):
                raise ValueError(reason)
            search = _Search(workload, device, environment, log, allow, budget_s)
        except (ValueError, RuntimeError, TypeError) as error:
            if isinstance(error, torch.AcceleratorError) or is_out_of_memory(error):
                raise
            with PythonState(workload.fn):
                call_of(workload.fn, workload)()  # This raises the workload's own errors.
            cause = error if type(error) is ValueError else summarise(error)
            raise Skip(f"it cannot be tuned, since {cause}") from None
        return search.run()


class _Search:
    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        environment: Environment,
        log: SearchLog,
        allow: str | None,
        budget_s: float | None,
    ) -> None:
        self.workload, self.device, self.environment, self.log = workload, device, environment, log
        log.announce("capturing the graph")
        self.captured = safe_capture(workload)
        nodes = self.captured.graph.graph.nodes
        self.tensors = tensors_of([node.meta.get("val") for node in nodes])
        self.convolutions = sum("convolution" in op_name(node) for node in nodes)
        self.matches = find_layers(self.captured.graph)
        self.groups = group_layers(self.matches)
        default_budget_s = _BASE_BUDGET_S + _BUDGET_PER_LAYER_S * len(self.groups)
        log.budget_s = budget_s or min(default_budget_s, _MAX_DEFAULT_BUDGET_S)
        self.record = Tuning(allow=allow, budget_s=log.budget_s)

        self.original = call_of(workload.fn, workload)
        self.original_s = quick_seconds(self.original, device)
        self.try_limit_s = min(_TRY_LIMIT_S, log.budget_s / 2) + _TRY_LIMIT_CALLS * self.original_s
        self.tf32 = device.type == "cuda" and environment.any_tf32
        dtypes = {tensor.dtype for tensor in self.tensors} | {getattr(torch, allow or "float64")}
        tolerance = max(tolerance_of(dtype, self.tf32) for dtype in dtypes)
        self.check = CallCheck(workload, self.original_s, tolerance)
        self.memory = PeakMemory(workload, device)
        self.record.original_memory_bytes = self._peak_memory(workload.fn)
        self.plans: dict[str, dict[str, Steps]] = {}
        self.results: dict[_Choice, Try] = {}
        self.host_bound: set[_Choice] = set()

    def run(self) -> TuningOutcome:
        record = self.record
        if unmatched := self.convolutions - len(self.matches):
            record.notes.append(
                f"Left as written: {unmatched} of {self.convolutions} convolutions, whose weights "
                "come from the inputs or which use a library's own op."
            )
        if self.check.all_zeros:
            record.notes.append(
                "The output is all zeros, so only the checks of single layers say anything. "
                "Try real weights or inputs."
            )
        LayerSearch(self.log, record.allow, self.tf32, self.try_limit_s).run(self.groups)
        self.plans = propose_plans(self.groups) | {_AS_WRITTEN: {}}
        self._try_plans()

        self.log.announce("racing the best against the original")
        outcome = TuningOutcome(self.workload.fn, record)
        plan: dict[str, Steps] = {}
        if (choice := self._best()) and (confirmed := self._confirm(choice)):
            outcome, plan = confirmed, self.plans[choice.plan_name]
        for group in self.groups:
            group.mark_winner(plan.get(group.name, ()))
        record.tries, record.untried = [*self.log.tries.values()], self.log.untried
        record.seconds = self.log.elapsed_s
        return outcome

    def _try_plans(self) -> None:
        """Tries each plan with every call rewrite that applies, and the best one with fewer."""
        rewrites = tuple(rewrite for rewrite in CALL_REWRITES if rewrite.applies(self.tensors))
        for name in self.plans:
            self._try(name, rewrites)
        best = self._best()
        name = best.plan_name if best else next(iter(self.plans))
        for count in reversed(range(len(rewrites))):
            for fewer in combinations(rewrites, count):
                self._try(name, fewer)

    def _try(self, plan_name: str, call_rewrites: tuple[CallRewrite, ...]) -> None:
        plan = self.plans[plan_name]
        replaced = sum(
            any(each.replaces_convolution for each in rewrites_in(plan.get(str(match.layer), ())))
            for match in self.matches
        )
        if replaced == self.convolutions:
            call_rewrites = tuple(each for each in call_rewrites if not each.needs_convolution)
        if not (plan or call_rewrites):
            return
        choice = _Choice(plan_name, call_rewrites)

        def measure(record: Try) -> None:
            tuned, _ = self._build(choice)
            record.relative_error = self.check.error(tuned)
            call = call_of(tuned, self.workload)
            if [y.stride() for y in tensors_of(call())] != self.captured.output_strides:
                raise WrongResult("its outputs have another layout")
            seconds = quick_seconds(call, self.device)
            record.time_us = 1e6 * seconds
            if time_single_call(call, self.device).host_s > _HOST_BOUND_SHARE * seconds:
                self.host_bound.add(choice)

        names = [plan_name, *(rewrite.name for rewrite in call_rewrites)]
        time_limit_s = self.try_limit_s * (2 + len(self.groups) / 5)
        # One plan is tried even beyond the budget, or the layers' results would be wasted.
        budget_share = 1 if self.results else inf
        record = self.log.run_try(None, names, measure, time_limit_s, budget_share)
        if record and record.outcome == "slower":
            self.results[choice] = record

    def _best(self) -> _Choice | None:
        """Returns the fastest choice, where each call rewrite must gain enough to be worth it."""

        def cost(choice: _Choice) -> float:
            penalty = MIN_GAIN ** len(choice.call_rewrites)
            if choice in self.host_bound:
                penalty *= _HOST_BOUND_PENALTY
            return (self.results[choice].time_us or inf) * penalty

        return min(self.results, key=cost, default=None)

    def _build(self, choice: _Choice) -> tuple[Rewritten, int]:
        """Returns the module and the bytes that it keeps, not counting a CUDA graph's pool."""
        captured, workload = self.captured, self.workload
        graph = rewire(captured, self.matches, self.plans[choice.plan_name])
        run = apply_call_rewrites(graph.forward, choice.call_rewrites, captured.examples)
        with autocast_context(workload):
            tuned = Rewritten(workload.fn, workload.inputs, captured, run)
        nodes = [node for node in graph.graph.nodes if node.op in ("get_attr", "call_module")]
        attributes = [getattr(graph, node.target) for node in nodes]
        kept = tensors_of([each if torch.is_tensor(each) else vars(each) for each in attributes])
        if any(rewrite.keeps_input_copies for rewrite in choice.call_rewrites):
            kept += captured.examples
        return tuned, sum({tensor.data_ptr(): tensor.nbytes for tensor in kept}.values())

    def _confirm(self, choice: _Choice) -> TuningOutcome | None:
        """Races a choice against the original, and completes the record if it wins."""
        record, result = self.record, self.results[choice]
        if (result.time_us or 0) > 1e6 * self.original_s * _MAX_SLOWDOWN_TO_RACE:
            return None
        start_s = self.log.elapsed_s
        tuned, extra_bytes = self._build(choice)
        build_time_s = self.log.elapsed_s - start_s
        error = self.check.error(tuned)
        times = race(self.original, call_of(tuned, self.workload), self.device)
        record.original_us, record.tuned_us = 1e6 * times.original_s, 1e6 * times.tuned_s
        record.gain, record.noise = times.original_s / times.tuned_s, times.noise
        if not times.won:
            result.reason = "no gain beyond the noise"
            return None
        plan, call_rewrites = self.plans[choice.plan_name], choice.call_rewrites
        benchmarked = cudnn_benchmark in call_rewrites
        result.outcome, record.kept_original = "won", False
        record.rewrites = [rewrite.name for rewrite in call_rewrites]
        record.layers = [g.summary(plan.get(g.name, ()), benchmarked) for g in self.groups]
        record.relative_error, record.reference = error, self.check.reference_name
        record.tuned_memory_bytes = (self._peak_memory(tuned) or 0) + extra_bytes
        tolerance = self.check.tolerance
        source = emit(record, self.environment, self.workload, plan, call_rewrites, tolerance)
        return TuningOutcome(tuned, record, source, extra_bytes, build_time_s)

    def _peak_memory(self, fn: Callable[..., Any]) -> int | None:
        call = call_of(fn, self.workload)
        gc.collect()  # Otherwise what the tries left behind could be freed during the call.
        self.memory.start()
        call()
        return self.memory.read_bytes(call)
