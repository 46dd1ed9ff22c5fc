"""Tunes one example's training step: the recipe, each pass, whole plans, and then a race."""

from collections import Counter
from typing import Any

import torch

from profiler.measure.accuracy import smallest_normal, tolerance_of
from profiler.measure.timing import time_single_call
from profiler.runs.records import Environment
from profiler.runs.tuning import Try, Tuning
from profiler.tuning import estimates
from profiler.tuning.plan_search import AS_WRITTEN, COMPILE_LIMIT_S
from profiler.tuning.python_state import PythonState
from profiler.tuning.runtime.dispatch import is_exported
from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.rewrite import Pass
from profiler.tuning.search_log import SearchLog, WrongResult
from profiler.tuning.timing import quick_seconds
from profiler.tuning.training.pass_search import PassSearch, count_passes
from profiler.tuning.training.step_check import StepCheck
from profiler.tuning.training.step_race import HOPELESS, Entry, StepRace, StepWinner, as_module
from profiler.tuning.training.steps import TrainingStep
from profiler.tuning.training_runtime.compiling import site_in_compiled_step
from profiler.tuning.training_runtime.step import StepProgram, compile_step, graph_step
from profiler.views import units
from profiler.workload.building import resident_tensors, tensors_in
from profiler.workload.passes import autograd_nodes
from profiler.workload.scenario import Skip, Workload

_BASE_S, _PER_PASS_S, _MAX_PASSES_S, _STEPS = 14, 1, 100, 40  # These make the default budget.
_TRY_LIMIT_S, _TRY_LIMIT_STEPS = 60, 30
_FLOAT64_SLOWDOWN = 30
_FEW_SITES = 3
_NOTABLE_SAVING = 0.25  # This is a share of the original step.
_MIN_SAVING_TO_COMPILE = 0.02  # A second compile must promise this share of the recipe's step.


def tune_step(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    record: Tuning,
    budget_s: float | None,
) -> StepWinner | None:
    """Completes the record, and returns the winner unless the original is kept."""
    if isinstance(workload.fn, torch.jit.ScriptModule) or is_exported(workload.fn):
        raise Skip("tuning a training step needs the model's Python source")
    if record.allow:
        raise Skip("a training step's precision is set by autocast, so `allow` does not apply")
    record.training, initial = True, PythonState(workload.fn)
    try:
        return _StepSearch(workload, device, environment, log, record, budget_s, initial).run()
    finally:
        with torch.no_grad():
            initial.restore()


class _StepSearch:
    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        environment: Environment,
        log: SearchLog,
        record: Tuning,
        budget_s: float | None,
        initial: PythonState,
    ) -> None:
        self._device, self._log, self._record = device, log, record
        self._fn, self._entries = workload.fn, list[Entry]()
        self._deterministic = environment.deterministic
        log.announce("running the step")
        self._step = step = TrainingStep(workload)
        self._counts = count_passes(step)
        roots = [y for y in tensors_in(step.forward(self._fn)) if y.requires_grad]
        on_gpu = device.type == "cuda"
        self._compile_s = estimates.step_compile_s(len(autograd_nodes(roots)), on_gpu)
        del roots
        first_s = time_single_call(step.call_of(self._fn), device).total_s
        log.require_time(4 * first_s, "checking the step")
        self._step_s = quick_seconds(step.call_of(self._fn), device)
        self._limit_s = _TRY_LIMIT_S + _TRY_LIMIT_STEPS * self._step_s
        # On a GPU, the default budget grows by the time of each compile.
        self._always_compiles = on_gpu and not budget_s
        passes_s = min(_BASE_S + _PER_PASS_S * len(self._counts), _MAX_PASSES_S)
        log.budget_s = budget_s or log.elapsed_s + passes_s + _STEPS * self._step_s
        self._race = StepRace(step, device, record)

        log.announce("computing the right outputs and gradients")
        with torch.no_grad():
            initial.restore()
        dtypes = {
            workload.autocast or torch.float64,
            *(x.dtype for x in resident_tensors(workload)),
        }
        dtypes |= {site.dtype for site, _ in self._counts}
        tolerance = max(tolerance_of(dtype, on_gpu and environment.any_tf32) for dtype in dtypes)
        references = [torch.float32] if dtypes & {torch.float16, torch.bfloat16} else []
        if log.has_time(2 * _FLOAT64_SLOWDOWN * self._step_s, share=0.7):
            references.insert(0, torch.float64)
        self._check = StepCheck(step, device, tolerance, smallest_normal(dtypes), references)
        shapes = [tuple(x.shape) for x in tensors_of(tuple(workload.inputs))]
        # The reference of a later check is the original, which has rounding errors of its own.
        self._plain = Plan(input_shapes=shapes, tolerance=2 * self._check.widest_tolerance)

    def run(self) -> StepWinner | None:
        log, record = self._log, self._record
        few = len({site for site, _ in self._counts}) <= _FEW_SITES
        compiles = self._always_compiles or log.has_time(self._compile_s, share=0.6)
        if few or not compiles:
            self._try_uncompiled(share=0.3 if compiles and not self._always_compiles else 0.7)
        if not compiles:
            record.notes.append(
                f"A budget of {log.budget_s:.3g} s has no room for compiling, so torch.compile may "
                f"be faster. One of about {log.budget_s + 3 * self._compile_s:.0f} s has."
            )
        elif recipe := self._try_compiled(AS_WRITTEN, self._plain, None):
            record.recipe_us, record.recipe_compile_s = recipe.result.time_us, recipe.build_time_s
            self._compile_s = recipe.build_time_s
            self._try_passes_for_compiler(1e-6 * (recipe.result.time_us or 0))
        else:
            record.notes.append(f"The recipe cannot be used: {log.tries[-1].reason}.")
            if not few:
                self._try_uncompiled(share=0.8)
        log.announce("racing the best against the original")
        if not (winner := self._race.run(self._entries, self._step_s, self._check)):
            self._note_lost_saving()
        return winner

    def _note_lost_saving(self) -> None:
        """Adds a note if the uncompiled step saves less than half of what its passes save alone."""
        for entry in self._entries:
            if entry.passes and not entry.plan.call_rewrites:
                saved_us, step_us = 1e6 * entry.passes.saved_s, 1e6 * self._step_s
                step_saved_us = step_us - entry.cost
                if saved_us > _NOTABLE_SAVING * step_us and saved_us > 2 * step_saved_us:
                    self._record.notes.append(
                        f"Timed alone, the rewritten passes save {units.duration(saved_us)}, but "
                        "the whole step does not: a rewritten layer needs more host time. Tune "
                        "the model around these layers, or a larger batch."
                    )

    def _try_passes_for_compiler(self, recipe_s: float) -> None:
        log, counts = self._log, Counter[Any]()
        for (site, name), count in self._counts.items():
            counts[site_in_compiled_step(site), name] += count
        reserved_s = 0 if self._always_compiles else self._compile_s
        # Around a lone layer, a compiler finds too little to catch up with the best plan so far.
        lone_layer = sum(counts.values()) <= len(Pass) and len(self._step.leaves) <= len(Pass)
        lone_layer &= HOPELESS * self._best_cost() < 1e6 * recipe_s
        if lone_layer or not log.has_time(reserved_s, share=0.9):
            return
        passes = PassSearch(log, counts, ", compiled", self._limit_s)
        passes.run(recipe_s, share=0.9 - reserved_s / log.budget_s)
        if passes.saved_s >= _MIN_SAVING_TO_COMPILE * recipe_s:
            self._try_compiled("passes chosen for the compiler", self._plan_of(passes), passes)

    def _best_cost(self) -> float:
        return min([1e6 * self._step_s, *(entry.cost for entry in self._entries)])

    def _plan_of(self, passes: PassSearch) -> Plan:
        plan = self._plain._replace(layers=passes.table())
        without = passes.table(with_kernels=False) if plan.has_generated_kernels else {}
        return plan._replace(layers_without_kernels=without)

    def _try_uncompiled(self, share: float) -> None:
        passes = PassSearch(self._log, self._counts, "", self._limit_s)
        passes.run(self._step_s, share)
        if not (plan := self._plan_of(passes)).changes_nothing:
            self._try("each pass at its best", plan, StepProgram(plan, may_fall_back=False), passes)

    def _try_compiled(self, name: str, plan: Plan, passes: PassSearch | None) -> Entry | None:
        """Tries a plan compiled, with CUDA graphs and without. Returns the first that is right."""
        program, entries, start_s = StepProgram(plan, may_fall_back=False), [], self._log.elapsed_s
        can_graph = graph_step.applies(resident_tensors(self._step.workload))
        for more in [(graph_step,), ()] if can_graph else [()]:
            compiled = plan._replace(call_rewrites=(compile_step, *more))
            entries.append(self._try(name, compiled, program, passes))
            is_hopeless = (entry := entries[-1]) and entry.cost > HOPELESS * self._best_cost()
            if is_hopeless or not program.graphed:  # With no graph, it could not be compiled.
                break
        if self._always_compiles:
            self._log.budget_s += self._log.elapsed_s - start_s
        right = [*filter(None, entries)]
        for each in right:
            each.build_time_s = right[0].build_time_s
        return right[0] if right else None

    def _try(
        self, name: str, plan: Plan, program: StepProgram, passes: PassSearch | None
    ) -> Entry | None:
        start_s, build_time_s = self._log.elapsed_s, 0.0

        def measure(record: Try) -> None:
            nonlocal build_time_s
            tuned = as_module(program, plan, self._fn)
            record.relative_error = self._check.error(tuned)
            build_time_s, compiled = self._log.elapsed_s - start_s, len(program.graphed)
            if self._deterministic and not self._check.repeats_exactly(tuned):
                raise WrongResult("two steps from the same state differ")
            for _ in range(2):
                self._step.run(tuned)
            if len(program.graphed) > compiled:
                raise ValueError("the model changes on every step, and would be compiled again")
            if graph_step in plan.call_rewrites and not any(it.graphs for it in program.graphed):
                reasons = "; ".join({it.failure for it in program.graphed})
                raise ValueError(f"no CUDA graph could be captured: {reasons}")
            record.time_us = 1e6 * quick_seconds(self._step.call_of(tuned), self._device)

        names = [name, *(rewrite.name for rewrite in plan.call_rewrites)]
        result = self._log.run_try(None, names, measure, self._limit_s + COMPILE_LIMIT_S, fits=True)
        program.release_graphs(for_good_reason=True)
        if not (result and result.outcome == "slower"):
            return None
        self._entries.append(Entry(plan, program, passes, result, build_time_s))
        return self._entries[-1]
