"""Tunes one example, for inference or for training: its layers, whole plans, and then a race."""

import torch

from profiler import units
from profiler.runs.tuning import Allowed, Tuning
from profiler.torch_compat.inductor import compile_workers
from profiler.tuning.checks.call_check import CallCheck, settle_model
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.coverage import left_as_written
from profiler.tuning.search.log import SearchLog, default_budget_s
from profiler.tuning.search.plan_search import Entry, PlanSearch
from profiler.tuning.search.stages import search_inference, search_step
from profiler.tuning.search.timing import LONG_CALL_S, quick_seconds
from profiler.tuning.search.tries import Tries, saved_us
from profiler.tuning.survey import survey
from profiler.tuning.work import direct_products, slowest_seconds
from profiler.workload.scenario import Skip, Workload

_CALLS = 20  # The default budget has room for this many calls of the original.
_FLOAT64_SLOWDOWN, _FLOAT64_SHARE = 30, 0.3  # The reference may take this share of the budget.
_NOTABLE_SAVING = 0.25  # This is a share of the original call.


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
        self._runner, self._why_uncompiled = runner, why_uncompiled
        log.compiles_for_free = device.type == "cuda" and not record.budget_s

    def run(self) -> Program | None:
        """Completes the record, and returns the winner unless the original is kept."""
        self._log.announce("running the original")
        if self._log.compiles_for_free:  # The workers take seconds to start, so they start now.
            compile_workers()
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
        self._tries = Tries(
            self._log, self._record, self._device, self._plans, self._check, self._call_s
        )
        search = search_step if self._workload.pass_ else search_inference
        search(self._tries, self._found, not self._why_uncompiled)
        if not (winner := self._plans.race(self._record, self._call_s)):
            for group in self._tries.groups:
                group.mark_winner(())
            self._note_lost_saving()
        else:
            self._record_win(winner)
        is_traced = winner and winner.program.plan.call_rewrites and not self._workload.pass_
        in_graphs = [it for it in self._tries.groups if it.matches] if is_traced else None
        self._record.left_as_written = left_as_written(
            self._found, self._tries.groups, in_graphs, self._plans.tracer.runs
        )
        return winner.program if winner else None

    def _measure_the_original(self) -> None:
        log, record, workload, found = self._log, self._record, self._workload, self._found
        call = self._plans.call(None)
        self._call_s = log.clock.seconds(call, 1, self._device, [])
        if self._call_s < LONG_CALL_S or workload.pass_:
            self._call_s = quick_seconds(log.clock, call, self._device, [])
        layers_s = default_budget_s(len(found.sites), bool(workload.pass_))
        default_s = log.elapsed_s + layers_s + _CALLS * self._call_s
        log.budget_s = record.budget_s or default_s
        log.require_time(3 * self._call_s, "checking the call")
        if log.has_time(self._call_s, share=0.3):
            record.original_memory_bytes = self._plans.peak_memory(None)

        log.announce("computing the right results")
        dtypes = found.dtypes | {getattr(torch, Allowed.of(record.allow).dtype or "float64")}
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

    def _record_win(self, entry: Entry) -> None:
        record, plans = self._record, self._plans
        entry.result.outcome, record.kept_original = "won", False
        if "inductor" in entry.result.rewrites:
            record.compile_s = self._tries.compile_s[entry.result.rewrites[0]]
        record.rewrites = [*entry.program.plan.call_rewrites]
        record.blocks = {it: self._tries.block_counts[it] for it in entry.program.plan.blocks}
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
            alone_us, call_us = saved_us(entry.choices), 1e6 * self._call_s
            is_lost = alone_us > max(_NOTABLE_SAVING * call_us, 2 * (call_us - entry.cost_us))
            if is_lost and not entry.program.plan.call_rewrites:
                self._record.notes.append(
                    f"Timed alone, the rewritten layers save {units.duration(alone_us)}, but the "
                    "whole call does not: a rewritten layer needs more host time. Tune the model "
                    "around these layers, or a larger batch."
                )
