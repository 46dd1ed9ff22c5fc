"""Races the best plans for a training step against the original, and records the winner."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from profiler.measure.collectors.memory import PeakMemory
from profiler.runs.tuning import Try, Tuning
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.timing import RaceTime, quick_seconds, race
from profiler.tuning.training.pass_search import PassSearch
from profiler.tuning.training.step_check import StepCheck
from profiler.tuning.training.steps import TrainingStep
from profiler.tuning.training_runtime.step import StepProgram, graph_step

HOPELESS = 2  # A plan that is this much slower than the best is not pursued.
_REWRITE_PENALTY = 1.01  # Compiling costs time and a CUDA graph memory, so each must gain this.


class StepWinner(NamedTuple):
    """A plan that beat the original, with its program and the check that it passed."""

    plan: Plan
    program: StepProgram
    check: StepCheck
    extra_memory_bytes: int
    build_time_s: float


@dataclass(eq=False)
class Entry:
    """A whole plan that ran and is right. The recipe is the one with no `passes`."""

    plan: Plan
    program: StepProgram
    passes: PassSearch | None
    result: Try
    build_time_s: float

    @property
    def penalty(self) -> float:
        """The factor by which it must be faster than a plan with no rewrite of the whole step."""
        return _REWRITE_PENALTY ** len(self.plan.call_rewrites)

    @property
    def cost(self) -> float:
        """What plans are ranked by, in microseconds."""
        return (self.result.time_us or 0) * self.penalty


def as_module(program: StepProgram, plan: Plan, original: Any) -> Callable[..., Any]:
    """Returns a function like the original. Plans that share a program differ in `graph_step`."""

    def call(*args: Any, **keywords: Any) -> Any:
        program.plan = plan
        return program(original, args, keywords)

    return call


class StepRace:
    """Create it before any plan is built, since it measures their memory."""

    def __init__(self, step: TrainingStep, device: torch.device, record: Tuning) -> None:
        self._step, self._device, self._record = step, device, record
        self._original, self._memory = step.workload.fn, PeakMemory(step.workload, device)
        record.original_memory_bytes = self._peak_memory(self._original)

    def run(self, entries: Sequence[Entry], step_s: float, check: StepCheck) -> StepWinner | None:
        """Races the best plan and the recipe against the original, whose step takes `step_s`."""
        if not entries:
            return None
        record, first = self._record, min(entries, key=lambda entry: entry.cost)
        recipe = next((entry for entry in entries if entry.passes is None), first)
        finalists = (
            [*{first: None, recipe: None}] if recipe.cost < HOPELESS * first.cost else [first]
        )
        try:
            original, *times = self._time_in_turns(finalists, step_s)
        except torch.OutOfMemoryError:
            if not (graphed := [it for it in finalists if graph_step in it.plan.call_rewrites]):
                raise
            graphed[-1].result.reason = "its CUDA graphs do not fit in memory beside the original"
            entries, times = [entry for entry in entries if entry is not graphed[-1]], []
        if not times:  # The error's frames have let go of their memory only now.
            return self.run(entries, step_s, check)
        found = dict(zip(finalists, times, strict=True))
        best = min(found, key=lambda entry: found[entry].median_s * entry.penalty)
        if recipe.passes is None and recipe in found:
            record.recipe_us = 1e6 * found[recipe].median_s
        record.original_us, record.tuned_us = 1e6 * original.median_s, 1e6 * found[best].median_s
        record.gain = original.median_s / found[best].median_s
        record.noise = original.noise + found[best].noise
        if not found[best].beats(original):
            best.result.reason = "no gain beyond the noise"
            return None
        return self._record_win(best, check)

    def _time_in_turns(self, finalists: Sequence[Entry], step_s: float) -> list[RaceTime]:
        tuned = (as_module(entry.program, entry.plan, self._original) for entry in finalists)
        calls = [*map(self._step.call_of, (self._original, *tuned))]
        known_s = [step_s, *(1e-6 * (entry.result.time_us or 0) for entry in finalists)]
        try:
            for call in calls:
                call()
            return race(calls, known_s, self._device, lambda _: True)
        finally:
            for entry in finalists:
                entry.program.release_graphs(for_good_reason=True)

    def _record_win(self, entry: Entry, check: StepCheck) -> StepWinner:
        record, program = self._record, entry.program
        tuned = as_module(program, entry.plan, self._original)
        record.original_forward_us = self._forward_us(self._original)
        record.relative_error, record.reference = check.error(tuned), check.reference_name
        record.tuned_forward_us = self._forward_us(tuned)
        extra_bytes = sum(it.graphs.kept_bytes for it in program.graphed if it.graphs)
        if (peak_bytes := self._peak_memory(tuned)) is not None:
            record.tuned_memory_bytes = peak_bytes + extra_bytes
        program.release_graphs(for_good_reason=True)
        entry.result.outcome, record.kept_original = "won", False
        record.rewrites = [rewrite.name for rewrite in entry.plan.call_rewrites]
        record.layers = entry.passes.mark_winners() if entry.passes else []
        loose, checked = check.loose
        if loose:
            record.notes.append(
                f"The model magnifies rounding: in {loose} of {checked} checked tensors, the "
                "original itself is over 10% off. For those, the checks of single passes say more."
            )
        return StepWinner(entry.plan, program, check, extra_bytes, entry.build_time_s)

    def _forward_us(self, fn: Any) -> float:
        return 1e6 * quick_seconds(partial(self._step.forward, fn), self._device)

    def _peak_memory(self, fn: Any) -> int | None:
        call = self._step.call_of(fn)
        gc.collect()  # Otherwise what the tries left behind could be freed during the call.
        self._memory.start()
        if self._device.type == "cuda":
            call()
        return self._memory.read_bytes(call)
