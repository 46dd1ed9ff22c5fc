"""Tunes one example: its layers one by one, the expert's recipe, whole plans, and then a race."""

import torch

from profiler.measure.accuracy import smallest_normal, tolerance_of
from profiler.measure.collectors.memory import PeakMemory
from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning import estimates
from profiler.tuning.budget import Budget
from profiler.tuning.call_check import CallCheck
from profiler.tuning.candidates import step_names
from profiler.tuning.final_race import FinalRace, Winner
from profiler.tuning.generated import is_generated
from profiler.tuning.layer_group import group_layers
from profiler.tuning.layer_search import LayerSearch
from profiler.tuning.plan_search import AS_WRITTEN, PlanSearch
from profiler.tuning.proposals import (
    clearly_beats_original,
    close_rival_without_kernels,
    propose_for_compiler,
    propose_plans,
)
from profiler.tuning.rescaling import rescaled
from profiler.tuning.rewrites.inductor import inductor
from profiler.tuning.rewrites.recipe import recipe
from profiler.tuning.runtime.capture import capture, op_name
from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.search_log import SearchLog
from profiler.tuning.state_check import FirstCalls
from profiler.tuning.timing import LONG_CALL_S, quick_seconds
from profiler.workload.building import autocast_context
from profiler.workload.keywords import split_inputs
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

# One try may take this many seconds, plus the time of this many calls of the original.
_TRY_LIMIT_S, _TRY_LIMIT_CALLS = 10, 30
_FLOAT64_SLOWDOWN, _FLOAT64_SHARE = 30, 0.15  # The reference may take this share of the budget.
_FEW_LAYERS = 3


class ExampleSearch:
    """Creating it captures the call, and raises ValueError if no graph can stand in for it."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        environment: Environment,
        log: SearchLog,
        record: Tuning,
        first: FirstCalls,
        budget_s: float | None,
    ) -> None:
        self.workload, self.device, self.log, self.record = workload, device, log, record
        log.require_time(2 * first.call_s, "capturing and checking the call")
        log.announce("capturing the graph")
        with autocast_context(workload):
            self.captured = capture(workload.fn, *split_inputs(workload.inputs))
        self.groups = group_layers(find_layers(self.captured.graph))
        self.call_s = first.call_s
        if self.call_s < LONG_CALL_S:
            self.call_s = quick_seconds(call_of(workload.fn, workload), device)
        on_gpu, compile_s = device.type == "cuda", estimates.compile_s(self.captured)
        self.budget = Budget(log, budget_s, on_gpu, len(self.groups), self.call_s, compile_s)

        log.require_time(self.call_s, "checking the call")
        log.announce("computing the right outputs")
        tf32, allowed = on_gpu and environment.any_tf32, record.allow
        dtypes = {x.dtype for x in self.captured.tensors} | {getattr(torch, allowed or "float64")}
        self._precision = (
            max(tolerance_of(dtype, tf32) for dtype in dtypes),
            smallest_normal(dtypes),
        )
        self.check = CallCheck(workload, first.outputs, *self._precision, self._affords_float64())
        self.rescaled = self._rescaled_check() if self.check.is_blind else None

        limit_s = min(_TRY_LIMIT_S, log.budget_s / 2) + _TRY_LIMIT_CALLS * self.call_s
        self.layers = LayerSearch(log, self.groups, allowed, tf32, self.call_s, limit_s)
        limit_s *= 2 + len(self.groups) / 5
        self.plans = PlanSearch(
            log, workload, device, self.captured, self.groups, self.check, self.call_s, limit_s
        )
        self.final = FinalRace(self.plans, record, PeakMemory(workload, device), self.rescaled)
        if log.has_time(self.call_s, share=0.5):
            record.original_memory_bytes = self.final.peak_memory(workload.fn)

    def run(self) -> Winner | None:
        """Completes the record, and returns the winner unless the original is kept."""
        budget, plans = self.budget, self.plans
        self._note_limits()
        self.layers.for_compiler = self._may_compile(budget.recipe_s)
        if budget.guarantees_compiling:  # The recipe's time then sets the budget.
            self._try_recipe()
            self.layers.try_likeliest(share=1)
        else:  # A compile that is slower than its estimate must not cost the likeliest gains.
            self.layers.try_likeliest(budget.layer_share(0))
            self._try_recipe()
        compiles = 0
        if self.layers.for_compiler and self._may_compile(budget.own_compile_s):
            compiles = 2 if self.rescaled else 1  # The winner is built again for that check.
        self.layers.try_the_rest(budget.layer_share(compiles))

        proposed = propose_plans(self.groups)
        if rival := close_rival_without_kernels(self.groups):
            proposed["no generated kernels"] = rival
        plans.layers |= proposed
        names = [*proposed] if clearly_beats_original(self.groups) else [*proposed, AS_WRITTEN]
        for index, name in enumerate(names):
            choice = plans.choice(name)
            # One plan is tried even beyond the budget, or the layers' results would be wasted.
            first = index == 0 and self.log.has_time(3 * plans.expected_s(choice))
            plans.run_try(choice, fits=first or None)
        self._try_compiled_plans()
        if ranked := plans.ranked():
            plans.try_with_fewer(ranked[0])
        else:
            plans.try_with_fewer(plans.choice(next(iter(proposed), AS_WRITTEN)))

        winner = self.final.run()
        for group in self.groups:
            group.mark_winner(tuple(winner.plan.steps_for(group.layer)) if winner else ())
        return winner

    def _affords_float64(self) -> bool:
        direct = sum(len(it.matches) * estimates.direct_products(it.layer) for it in self.groups)
        call_s = estimates.float64_s(direct, self.device.type == "cuda")
        call_s = max(call_s, _FLOAT64_SLOWDOWN * self.call_s)
        return 2 * call_s <= _FLOAT64_SHARE * self.log.budget_s

    def _rescaled_check(self) -> tuple[Workload, CallCheck] | None:
        self.log.require_time(3 * self.call_s, "the check on rescaled weights")
        if (workload := rescaled(self.workload)) is None:
            return None
        outputs = [y.clone() for y in tensors_of(call_of(workload.fn, workload)())]
        if not all(y.isfinite().all() for y in outputs):
            return None
        check = CallCheck(workload, outputs, *self._precision, self._affords_float64())
        return None if check.is_blind or check.is_chaotic else (workload, check)

    def _note_limits(self) -> None:
        convolutions = sum("convolution" in op_name(it) for it in self.captured.graph.graph.nodes)
        if unmatched := convolutions - sum(len(group.matches) for group in self.groups):
            self.record.notes.append(
                f"Left as written: {unmatched} of {convolutions} convolutions, whose weights "
                "come from the inputs or which use a library's own op."
            )
        if self.rescaled:
            self.record.notes.append(
                "With these weights the output underflows or ignores the input, so the winner "
                "is also checked on a copy with rescaled weights."
            )
        elif self.check.is_blind:
            self.record.notes.append(
                "The output underflows or ignores the input, so only the checks of single layers "
                "say anything. Try real weights or inputs."
            )

    def _may_compile(self, seconds: float) -> bool:
        return self.budget.guarantees_compiling or self.budget.has_room_to_compile(seconds)

    def _try_recipe(self) -> None:
        budget, record, choice = self.budget, self.record, self.plans.recipe_choice()
        if isinstance(self.workload.fn, torch.jit.ScriptModule):
            record.notes.append(
                "The recipe was not tried: torch.compile cannot see into TorchScript."
            )
        elif not self._may_compile(budget.recipe_s + 4 * self.call_s):
            record.notes.append(
                f"A budget of {self.log.budget_s:.3g} s has no room for compiling, so "
                f"torch.compile may be faster. One of about {budget.with_compiling_s:.0f} s has."
            )
        elif result := self.plans.run_try(choice, fits=True):
            record.recipe_us = result.time_us
            if compiled := self.plans.compiled_part(choice):
                record.recipe_compile_s = compiled.seconds
                budget.note_recipe(compiled.seconds)
            if result.outcome != "slower":
                record.notes.append(f"The recipe cannot be used: {result.reason}.")

    def _try_compiled_plans(self) -> None:
        """Compiles the plan that was chosen for it, and then the others while there is time."""
        plans, budget = self.plans, self.budget
        if not (self.layers.for_compiler and self._may_compile(budget.own_compile_s)):
            if self.record.recipe_compile_s:
                self.record.notes.append("The budget had room to compile the recipe alone.")
            return
        first, *others = self._plans_to_compile()
        start_s = self.log.elapsed_s
        plans.run_try(plans.choice(first, inductor), fits=True)
        seconds = self.log.elapsed_s - start_s + (budget.own_compile_s if self.rescaled else 0)
        if plans.recipe_choice() in plans.results:
            plans.run_try(plans.choice(AS_WRITTEN, recipe))
        for name in others:
            plans.run_try(plans.choice(name, inductor), budget.has_room_to_compile(seconds))

    def _plans_to_compile(self) -> list[str]:
        plans, groups = self.plans, self.groups
        names = [plans.add("layers chosen for the compiler", propose_for_compiler(groups))]
        # A rewrite that is made of several ops may be slow until a compiler has fused them.
        for group in groups if len(groups) == 1 else ():
            for steps in group.results:
                if group.is_replaced(steps) and not is_generated(steps):
                    names.append(plans.add(", ".join(step_names(steps)), {group.layer.key: steps}))
        # With many layers, each compile is slow, and a plan that was not made for it seldom wins.
        if len(groups) <= _FEW_LAYERS:
            names += [choice.layers_name for choice in plans.ranked() if not choice.compilers]
        plain = propose_for_compiler(groups, plain=True)
        return list(dict.fromkeys([*names, plans.add("layouts chosen for the compiler", plain)]))
