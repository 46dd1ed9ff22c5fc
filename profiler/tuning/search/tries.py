"""Tries layers and whole plans for one example, as far as its budget goes."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import combinations

import torch

from profiler.runs.tuning import Allowed, Tuning
from profiler.tuning.checks.call_check import CallCheck
from profiler.tuning.plan import BlockName, CallRewrite, SitePlan
from profiler.tuning.runtime.autotuning import may_autotune
from profiler.tuning.search.layer_group import LayerGroup, host_cost_us
from profiler.tuning.search.layer_search import LayerSearch
from profiler.tuning.search.log import OVERRUN, TRY_LIMIT_S, SearchLog
from profiler.tuning.search.plan_search import RECIPE, Blocks, Entry, PlanSearch
from profiler.tuning.search.proposals import Choices
from profiler.tuning.search.timing import LONG_CALL_S, LayerTimer

COMPILED = ", compiled"  # This ends the name of a layer that was timed as a compiled step has it.
CLEAR_GAIN = 2

_LAYER_SHARE = 0.7  # The rest of the budget is for whole plans.
_MIN_COMPILE_S = 45  # With less time left, nothing is compiled.
_TRY_LIMIT_CALLS = 30


@dataclass
class Tries:
    """What inference and training share. One call of the original takes `call_s`."""

    log: SearchLog
    record: Tuning
    device: torch.device
    plans: PlanSearch
    check: CallCheck
    call_s: float
    groups: list[LayerGroup] = field(default_factory=list)  # These have been searched.
    compile_s: dict[str, float] = field(default_factory=dict)  # These are by the plans' names.
    block_counts: Counter[BlockName] = field(default_factory=Counter)  # These are in one call.

    def __post_init__(self) -> None:
        self.allowed = Allowed.of(self.record.allow)
        self.limit_s = TRY_LIMIT_S + _TRY_LIMIT_CALLS * self.call_s
        self._host_us = host_cost_us(self.device)

    def search_layers(
        self,
        groups: Sequence[LayerGroup],
        compiles: bool,
        is_last: bool,
        step_s: float = 0,
        brief: Container[LayerGroup] = (),
    ) -> None:
        """Tries these layers' candidates. With `is_last`, only the first compiles follow.

        The layers in `brief` get one candidate each, and the others if they are searched again.
        """
        self.groups += [it for it in groups if it not in self.groups]
        log, share = self.log, _LAYER_SHARE
        if compiles and is_last and self.log.compiles_for_free:
            share = 1
        elif (
            compiles and not self.log.compiles_for_free
        ):  # Half of what is left is kept for compiling.
            share = (1 + log.elapsed_s / log.budget_s) / 2
        self.layer_search(compiles).run(groups, share, step_s, brief)

    def layer_search(self, compiles: bool) -> LayerSearch:
        """Returns a search of single layers, which may be for a plan that `compiles`."""
        timer = LayerTimer(self.log.clock, self.device)
        return LayerSearch(self.log, timer, self.allowed, self.limit_s, compiles)

    def sites(self, choices: Choices, without_kernels: Choices) -> list[SitePlan]:
        """Returns a record for each layer, with these steps for a graph and its best for none."""
        own = (it for it in self.groups if not it.is_from_block)
        as_called = {_key(it): it for it in own if not it.name.endswith(COMPILED)}
        sites = []
        for key, group in (as_called | {_key(it): it for it in choices}).items():
            alone = as_called.get(key, group)
            # A compiled step's layer was timed in channels last, which it may not be outside one.
            gain = None if key in as_called else CLEAR_GAIN
            uncompiled = alone.best_alone(self._host_us, min_gain=gain)
            others = without_kernels.get(group) or alone.best_alone(with_kernels=False)
            sites.append(group.site_plan(choices.get(group, ()), uncompiled, others))
        return sites

    def try_uncompiled(self, groups: Sequence[LayerGroup]) -> None:
        """Tries the plan that replaces each convolution by itself, with no compiler."""
        choices = {it: it.best_alone(self._host_us) for it in groups}
        self.try_plan("each layer by itself", choices, self.sites(choices, {}), [])

    def try_compiled(
        self,
        name: str,
        choices: Choices,
        sites: Sequence[SitePlan],
        is_free: bool,
        blocks: Blocks = (),
    ) -> Entry | None:
        """Tries a plan under Inductor. A GPU's default budget leaves out one that `is_free`."""
        log, record, regions = self.log, self.record, self.plans.tracer.regions
        is_free &= self.log.compiles_for_free
        compiled_s = sum(it.compile_s for it in regions)
        fits = is_free or log.has_time(max(self.compile_s.values(), default=0), share=1)
        with log.compiling() if is_free else nullcontext():
            entry = self.try_plan(name, choices, sites, ["dynamo", "inductor"], fits, blocks)
        self.compile_s[name] = sum(it.compile_s for it in regions) - compiled_s
        if name == RECIPE and entry:
            record.recipe_us, record.recipe_compile_s = entry.result.time_us, self.compile_s[name]
        elif name == RECIPE and fits:
            record.notes.append(f"The recipe cannot be used: {log.tries[-1].reason}.")
        return entry

    def try_plan(
        self,
        name: str,
        choices: Choices,
        sites: Sequence[SitePlan],
        slow: Sequence[CallRewrite],
        fits: bool | None = None,
        blocks: Blocks = (),
    ) -> Entry | None:
        """Tries a plan with every quick rewrite of the call, or else without its CUDA graph."""
        quick: list[CallRewrite] = []
        if slow and self.device.type == "cuda":
            uses_cudnn = not all(group.is_replaced(steps) for group, steps in choices.items())
            autotunes = all(group.can_autotune(steps) for group, steps in choices.items())
            autotunes &= uses_cudnn and may_autotune(self.device) and name != RECIPE
            quick = ["cudnn_benchmark"] if autotunes and not self.record.training else []
            quick.append("cuda_graph")
        if fits is None:  # One plan is tried even beyond the budget, or all so far would be wasted.
            expected_s = max(self.call_s - 1e-6 * saved_us(choices), 0)
            is_first = not self.plans.entries and any(choices.values())
            fits = self.log.has_time(4 * expected_s, OVERRUN if is_first else 1)
            fits |= is_first and expected_s < LONG_CALL_S
        for rewrites in [quick, quick[:-1]] if quick else [quick]:
            program = self.plans.program(sites, *slow, *rewrites, blocks=blocks)
            if entry := self.plans.run_try(name, program, choices, self.check, self.limit_s, fits):
                return entry
            if "CUDA graph" not in str(self.log.tries and self.log.tries[-1].reason):
                break
        return None

    def try_best_with_fewer(self) -> None:
        """Tries the best plan so far without each subset of its quick rewrites."""
        if not (entry := min(self.plans.entries, key=lambda it: it.cost_us, default=None)):
            return
        plan, name = entry.program.plan, entry.result.rewrites[0]
        slow = [it for it in plan.call_rewrites if it in ("dynamo", "inductor")]
        quick = plan.call_rewrites[len(slow) :]
        for count in reversed(range(len(quick))):
            for fewer in combinations(quick, count):
                program = self.plans.program(plan.sites, *slow, *fewer, blocks=plan.blocks)
                fits = self.log.compiles_for_free or self.log.has_time(
                    8e-6 * entry.cost_us, share=1
                )
                self.plans.run_try(name, program, entry.choices, self.check, self.limit_s, fits)


def may_compile(log: SearchLog, record: Tuning) -> bool:
    """Returns whether the budget has room for that, and otherwise notes one that has."""
    if log.compiles_for_free or (record.budget_s and log.has_time(_MIN_COMPILE_S, share=1)):
        return True
    enough_s = max(log.budget_s, 3 * (log.elapsed_s + _MIN_COMPILE_S))
    record.notes.append(
        "The budget has no room for compiling, so torch.compile may be faster. One of about "
        f"{enough_s:.0f} s has."
    )
    return False


def _key(group: LayerGroup) -> object:
    return str(replace(group.layer, bias=None) if not group.matches else group.layer), group.pass_


def saved_us(choices: Choices) -> float:
    """Returns the time that these steps save, by the tries of single layers."""
    timed = [(group, steps) for group, steps in choices.items() if steps in group.results]
    return sum(group.cost_us((), True) - group.cost_us(steps, True) for group, steps in timed)
