"""Tunes one example, for inference or for training: its layers, whole plans, and then a race."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations

import torch

from profiler.errors import summarise
from profiler.runs.tuning import Allowed, Tuning
from profiler.tuning.checks.call_check import CallCheck, settle_model
from profiler.tuning.plan import CallRewrite, SitePlan
from profiler.tuning.rewrite import Pass, Steps, exact_steps, is_generated, step_names
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.autotuning import may_autotune
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.runtime.training_pass import call_in_compiled_step
from profiler.tuning.search.coverage import calls_outside, left_as_written
from profiler.tuning.search.layer_group import (
    HOST_COST_US,
    LayerGroup,
    groups_of_calls,
    groups_of_matches,
)
from profiler.tuning.search.layer_search import LayerSearch
from profiler.tuning.search.log import OVERRUN, SearchLog
from profiler.tuning.search.plan_search import RECIPE, Entry, PlanSearch
from profiler.tuning.search.proposals import Choices, CompilerCosts, propose_plans
from profiler.tuning.search.timing import LONG_CALL_S, LayerTimer, quick_seconds
from profiler.tuning.sites import ConvolutionCall
from profiler.tuning.survey import survey
from profiler.tuning.work import direct_products, slowest_seconds
from profiler.views import units
from profiler.workload.scenario import Skip, Workload

_BASE_S, _PER_LAYER_S, _MAX_DEFAULT_S, _CALLS = 18, 2, 120, 20  # These make the default budget.
_LAYER_SHARE = 0.7  # The rest of the budget is for whole plans.
_MIN_TRACE_S, _MIN_COMPILE_S = 6, 45  # With less time left, neither is begun.
_TRY_LIMIT_S, _TRY_LIMIT_CALLS = 20, 30  # One try may take these seconds and calls together.
_FLOAT64_SLOWDOWN, _FLOAT64_SHARE = 30, 0.3
_COMPILED = ", compiled"
_FEW_LAYERS, _MIN_SAVING_TO_COMPILE, _NOTABLE_SAVING, _CLEAR_GAIN = 3, 0.02, 0.25, 2


class ExampleSearch:
    """The search for one example. `why_uncompiled` rules out every plan that needs Dynamo."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        log: SearchLog,
        record: Tuning,
        runner: Runner,
        why_uncompiled: str,
    ) -> None:
        self._workload, self._device, self._log, self._record = workload, device, log, record
        self._allowed, self._why_uncompiled = Allowed.of(record.allow), why_uncompiled
        self._runner = runner
        # A GPU's default budget leaves out the time of the first compiles.
        self._always_compiles = log.compiles_for_free = (
            device.type == "cuda" and not record.budget_s
        )
        self._host_us = HOST_COST_US if device.type == "cuda" else 0
        self._groups: list[LayerGroup] = []
        self._compile_s: dict[str, float] = {}  # These are by the names of the plans.

    def run(self) -> Program | None:
        """Completes the record, and returns the winner unless the original is kept."""
        self._log.announce("running the original")
        settle_model(self._workload, self._survey)
        self._plans = PlanSearch(self._log, self._workload, self._device, self._runner)
        try:
            return self._search()
        finally:
            self._plans.state.restore()

    def _survey(self) -> None:
        start_s, self._found = self._log.elapsed_s, survey(self._workload)
        if self._workload.pass_ and not self._found.has_backward_pass:
            raise Skip("no output needs a gradient, so there is no backward pass to tune")
        self._log.require_time((self._log.elapsed_s - start_s) / 2, "timing the call")

    def _search(self) -> Program | None:
        self._measure_the_original()
        if self._workload.pass_:
            self._search_step()
        else:
            self._search_inference()
        if not (winner := self._plans.race(self._record, self._call_s)):
            for group in self._groups:
                group.mark_winner(())
            self._note_lost_saving()
        else:
            self._record_win(winner)
        is_traced = winner and winner.program.plan.call_rewrites and not self._workload.pass_
        in_graphs = [it for it in self._groups if it.matches] if is_traced else None
        self._record.left_as_written = left_as_written(
            self._found, self._groups, in_graphs, self._plans.tracer.runs
        )
        return winner.program if winner else None

    def _measure_the_original(self) -> None:
        log, record, workload, found = self._log, self._record, self._workload, self._found
        call = self._plans.call(None)
        self._call_s = log.clock.seconds(call, 1, self._device, [])
        if self._call_s < LONG_CALL_S or workload.pass_:
            self._call_s = quick_seconds(log.clock, call, self._device, [])
        layers_s = _PER_LAYER_S * len(found.sites) * (1.5 if workload.pass_ else 1)
        default_s = log.elapsed_s + min(_BASE_S + layers_s, _MAX_DEFAULT_S) + _CALLS * self._call_s
        log.budget_s = record.budget_s or default_s
        self._limit_s = _TRY_LIMIT_S + _TRY_LIMIT_CALLS * self._call_s
        log.require_time(3 * self._call_s, "checking the call")
        if log.has_time(self._call_s, share=0.3):
            record.original_memory_bytes = self._plans.peak_memory(None)

        log.announce("computing the right results")
        dtypes = found.dtypes | {getattr(torch, self._allowed.dtype or "float64")}
        is_narrow = any(it.itemsize == 2 for it in found.dtypes)
        wider = [torch.float32] if is_narrow and log.has_time(4 * self._call_s, share=0.5) else []
        wide_s = sum(slowest_seconds(it, direct_products(it)) for it in found.layers)
        if 2 * max(wide_s, _FLOAT64_SLOWDOWN * self._call_s) <= _FLOAT64_SHARE * log.budget_s:
            wider.insert(0, torch.float64)
        self._check = CallCheck(workload, self._plans.state, self._device, dtypes, wider)
        record.notes += self._check.notes
        if self._check.why_blind:
            self._why_uncompiled = f"only single layers can be checked: {self._check.why_blind}"
        if self._why_uncompiled:
            record.notes.append(f"No plan was compiled, since {self._why_uncompiled}.")

    def _search_inference(self) -> None:
        in_graphs = self._trace()
        alone = groups_of_calls(calls_outside(self._found, in_graphs or []), "{layer}")
        compiles = not self._why_uncompiled and self._may_compile() and in_graphs is not None
        self._groups = [*(in_graphs or []), *alone]
        is_small = len(self._groups) <= _FEW_LAYERS
        self._search_layers(self._groups, compiles, is_last=not is_small)
        if is_small or alone or not compiles:
            self._try_uncompiled(self._groups)
        if in_graphs is None:
            return
        if compiles:
            self._try_compiled_graphs(in_graphs, is_small)
        without = next(iter(propose_plans(in_graphs, with_kernels=False).values()))
        if is_small or not any("inductor" in it.result.rewrites for it in self._plans.entries):
            for name, choices in [
                *propose_plans(in_graphs).items(),
                ("no generated kernels", without),
            ]:
                self._try(name, choices, self._sites(choices, without), ["dynamo"])
        if self._plans.entries:
            self._try_with_fewer(min(self._plans.entries, key=lambda entry: entry.cost_us))

    def _trace(self) -> list[LayerGroup] | None:
        """Returns the layers in Dynamo's graphs, or None if the model is not traced."""
        if self._why_uncompiled or not self._log.has_time(_MIN_TRACE_S + 6 * self._call_s, share=1):
            return None
        self._log.announce("tracing the model")
        try:
            with self._log.compiling():
                matches = self._plans.trace()
        except torch.AcceleratorError:
            raise
        except Exception as error:
            why = error if isinstance(error, Unusable) else summarise(error)
            self._record.notes.append(f"No plan was compiled, since {why}.")
            return None
        return groups_of_matches(matches)

    def _try_compiled_graphs(self, groups: Sequence[LayerGroup], is_small: bool) -> None:
        costs = CompilerCosts(groups, LayerTimer(self._log.clock, self._device))
        proposed = {"layers chosen for the compiler": costs.propose()}
        without = costs.propose(with_kernels=False)
        proposed[RECIPE] = {it: _in_channels_last(it) for it in groups}
        # With many layers, each compile is slow, and a plan that was not made for it seldom wins.
        if is_small:
            # A rewrite that is made of several ops may be slow until a compiler has fused them.
            for group in groups if len(groups) == 1 else ():
                for steps in group.results:
                    if group.is_replaced(steps) and not is_generated(steps):
                        proposed[", ".join(step_names(steps))] = {group: steps}
            proposed["layouts chosen for the compiler"] = costs.propose(plain=True)
            proposed |= propose_plans(groups)
        for index, (name, choices) in enumerate(proposed.items()):
            self._try_compiled(name, choices, self._sites(choices, without), is_free=index < 2)

    def _search_step(self) -> None:
        compiles = not self._why_uncompiled and self._may_compile()
        is_small = len(self._found.sites) <= _FEW_LAYERS
        as_called = groups_of_calls(self._found.passes, "{name} of {layer}")

        def try_uncompiled(compiles: bool) -> None:
            self._groups += as_called
            self._search_layers(as_called, compiles, is_last=False, step_s=self._call_s)
            self._try_uncompiled(as_called)

        if is_small or not compiles:
            try_uncompiled(compiles)
        if not compiles:
            return
        sites = self._sites({}, {})
        if not (recipe := self._try_compiled(RECIPE, {}, sites, is_free=True)):
            return None if is_small else try_uncompiled(compiles=False)
        recipe_s = 1e-6 * recipe.cost_us
        # Around a lone layer, a compiler finds too little to catch up with the best plan so far.
        is_lone = self._found.passes.total() <= len(Pass)
        if not (is_lone and _CLEAR_GAIN * self._plans.best_us(self._call_s) < recipe.cost_us):
            counts = Counter[tuple[ConvolutionCall, Pass]]()
            for (call, name), count in self._found.passes.items():
                counts[call_in_compiled_step(call), name] += count
            groups = groups_of_calls(counts, "{name} of {layer}" + _COMPILED)
            self._search_layers(groups, compiles, is_last=True, step_s=recipe_s)
            self._groups += groups
            choices = {it: it.best_alone() for it in groups}
            if _saved_us(choices) >= _MIN_SAVING_TO_COMPILE * 1e6 * recipe_s:
                without = {it: it.best_alone(with_kernels=False) for it in groups}
                sites = self._sites(choices, without)
                self._try_compiled("passes chosen for the compiler", choices, sites, is_free=True)
        self._try_with_fewer(min(self._plans.entries, key=lambda entry: entry.cost_us))

    def _search_layers(
        self, groups: Sequence[LayerGroup], compiles: bool, is_last: bool, step_s: float = 0
    ) -> None:
        """`is_last` says that only the first compiles follow, which may be outside the budget."""
        log, share = self._log, _LAYER_SHARE
        if compiles and is_last and self._always_compiles:
            share = 1
        elif compiles and not self._always_compiles:  # Half of what is left is kept for compiling.
            share = (1 + log.elapsed_s / log.budget_s) / 2
        timer = LayerTimer(log.clock, self._device)
        LayerSearch(log, timer, self._allowed, self._limit_s, compiles).run(groups, share, step_s)

    def _sites(self, choices: Choices, without_kernels: Choices) -> list[SitePlan]:
        """Returns a record for each layer, with these steps for a graph and its best for none."""
        as_called = {_key(it): it for it in self._groups if not it.name.endswith(_COMPILED)}
        sites = []
        for key, group in (as_called | {_key(it): it for it in choices}).items():
            alone = as_called.get(key, group)
            # A compiled step's layer was timed in channels last, which it may not be outside one.
            gain = None if key in as_called else _CLEAR_GAIN
            uncompiled = alone.best_alone(self._host_us, min_gain=gain)
            others = without_kernels.get(group) or alone.best_alone(with_kernels=False)
            sites.append(group.site_plan(choices.get(group, ()), uncompiled, others))
        return sites

    def _try_uncompiled(self, groups: Sequence[LayerGroup]) -> None:
        choices = {it: it.best_alone(self._host_us) for it in groups}
        self._try("each layer by itself", choices, self._sites(choices, {}), [])

    def _try_compiled(
        self, name: str, choices: Choices, sites: Sequence[SitePlan], is_free: bool
    ) -> Entry | None:
        log, record, regions = self._log, self._record, self._plans.tracer.regions
        is_free &= self._always_compiles
        compiled_s = sum(it.compile_s for it in regions)
        fits = is_free or log.has_time(max(self._compile_s.values(), default=0), share=1)
        with log.compiling() if is_free else nullcontext():
            entry = self._try(name, choices, sites, ["dynamo", "inductor"], fits)
        self._compile_s[name] = sum(it.compile_s for it in regions) - compiled_s
        if name == RECIPE and entry:
            record.recipe_us, record.recipe_compile_s = entry.result.time_us, self._compile_s[name]
        elif name == RECIPE and fits:
            record.notes.append(f"The recipe cannot be used: {log.tries[-1].reason}.")
        return entry

    def _try(
        self,
        name: str,
        choices: Choices,
        sites: Sequence[SitePlan],
        slow: Sequence[CallRewrite],
        fits: bool | None = None,
    ) -> Entry | None:
        """Tries a plan with every quick rewrite of the call, or else without its CUDA graph."""
        quick: list[CallRewrite] = []
        if slow and self._device.type == "cuda":
            uses_cudnn = not all(group.is_replaced(steps) for group, steps in choices.items())
            autotunes = all(group.can_autotune(steps) for group, steps in choices.items())
            autotunes &= uses_cudnn and may_autotune(self._device) and name != RECIPE
            quick = ["cudnn_benchmark"] if autotunes and not self._workload.pass_ else []
            quick.append("cuda_graph")
        if fits is None:  # One plan is tried even beyond the budget, or all so far would be wasted.
            expected_s = max(self._call_s - 1e-6 * _saved_us(choices), 0)
            is_first = not self._plans.entries and any(choices.values())
            fits = (is_first and expected_s < LONG_CALL_S) or self._log.has_time(
                4 * expected_s, OVERRUN if is_first else 1
            )
        for rewrites in [quick, quick[:-1]] if quick else [quick]:
            program = self._plans.program(sites, *slow, *rewrites)
            if entry := self._plans.run_try(
                name, program, choices, self._check, self._limit_s, fits
            ):
                return entry
            if "CUDA graph" not in str(self._log.tries and self._log.tries[-1].reason):
                break
        return None

    def _try_with_fewer(self, entry: Entry) -> None:
        """Tries a plan without each subset of its quick rewrites."""
        plan, name = entry.program.plan, entry.result.rewrites[0]
        slow = [it for it in plan.call_rewrites if it in ("dynamo", "inductor")]
        quick = plan.call_rewrites[len(slow) :]
        for count in reversed(range(len(quick))):
            for fewer in combinations(quick, count):
                program = self._plans.program(plan.sites, *slow, *fewer)
                fits = self._always_compiles or self._log.has_time(8e-6 * entry.cost_us, share=1)
                self._plans.run_try(name, program, entry.choices, self._check, self._limit_s, fits)

    def _may_compile(self) -> bool:
        log = self._log
        if self._always_compiles or (
            self._record.budget_s and log.has_time(_MIN_COMPILE_S, share=1)
        ):
            return True
        enough_s = max(log.budget_s, 3 * (log.elapsed_s + _MIN_COMPILE_S))
        self._record.notes.append(
            "The budget has no room for compiling, so torch.compile may be faster. One of about "
            f"{enough_s:.0f} s has."
        )
        return False

    def _record_win(self, entry: Entry) -> None:
        record, plans = self._record, self._plans
        entry.result.outcome, record.kept_original = "won", False
        if "inductor" in entry.result.rewrites:
            record.compile_s = self._compile_s[entry.result.rewrites[0]]
        record.rewrites = [*entry.program.plan.call_rewrites]
        record.layers = [group.mark_winner(steps) for group, steps in entry.choices.items()]
        record.relative_error = entry.result.relative_error
        record.reference = self._check.reference_name
        if self._log.has_time(3e-6 * entry.cost_us):
            record.tuned_memory_bytes = plans.peak_memory(entry.program)
            record.weights_us = None if self._workload.pass_ else plans.weights_us(entry.program)
        if self._workload.pass_ and self._log.has_time(3 * self._call_s):
            record.original_forward_us, record.tuned_forward_us = map(
                plans.forward_us, (None, entry)
            )
        entry.program.release_graphs()

    def _note_lost_saving(self) -> None:
        """Adds a note if an uncompiled plan saves less than half of what its layers save alone."""
        for entry in self._plans.entries:
            saved_us, call_us = _saved_us(entry.choices), 1e6 * self._call_s
            is_lost = saved_us > max(_NOTABLE_SAVING * call_us, 2 * (call_us - entry.cost_us))
            if is_lost and not entry.program.plan.call_rewrites:
                self._record.notes.append(
                    f"Timed alone, the rewritten layers save {units.duration(saved_us)}, but the "
                    "whole call does not: a rewritten layer needs more host time. Tune the model "
                    "around these layers, or a larger batch."
                )


def _key(group: LayerGroup) -> object:
    return str(replace(group.layer, bias=None) if not group.matches else group.layer), group.pass_


def _saved_us(choices: Choices) -> float:
    timed = [(group, steps) for group, steps in choices.items() if steps in group.results]
    return sum(group.cost_us((), True) - group.cost_us(steps, True) for group, steps in timed)


def _in_channels_last(group: LayerGroup) -> Steps:
    """Torch has no such layout for a 1-d layer."""
    return exact_steps(group.layer, [(channels_last,)]) if len(group.layer.stride) > 1 else ()
