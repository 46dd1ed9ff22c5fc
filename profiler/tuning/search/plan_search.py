"""Builds, checks and times whole plans, as the object that the user would get."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

from profiler.measure.collectors.memory import PeakMemory
from profiler.runs.tuning import Try, Tuning
from profiler.torch_compat import is_deterministic
from profiler.tuning.checks.call_check import CallCheck
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.copies import copy_of_inputs
from profiler.tuning.plan import BlockName, CallRewrite, ExamplePlan, Layouts, SitePlan
from profiler.tuning.runtime.in_place import attach, sharing_state
from profiler.tuning.runtime.matching import LayerMatch, find_layers
from profiler.tuning.runtime.preparing import shapes_of
from profiler.tuning.runtime.program import Program, Tracer
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.log import COMPILE_LIMIT_S, SearchLog
from profiler.tuning.search.proposals import Choices
from profiler.tuning.search.race import Side, race
from profiler.tuning.search.timing import HOPELESS, MIN_GAIN, LayerTimer, quick_seconds
from profiler.tuning.snapshot import Snapshot
from profiler.workload.building import tensors_in
from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Workload

RECIPE = "the recipe"

Blocks = tuple[BlockName, ...]

# Each rewrite of the whole call costs time to start, or memory, so it must gain this much.
_PENALTIES = {"dynamo": MIN_GAIN, "inductor": MIN_GAIN, "cudnn_benchmark": 1.01, "cuda_graph": 1.01}
_CLOSE = 1.1


@dataclass(eq=False)
class Entry:
    """A whole plan that ran and is right."""

    program: Program
    choices: Choices
    result: Try

    @property
    def penalty(self) -> float:
        """The factor by which it must be faster than a plan with no rewrite of the whole call."""
        plan = self.program.plan
        return prod(_PENALTIES[it] for it in plan.call_rewrites) * (1.01 if plan.blocks else 1)

    @property
    def cost_us(self) -> float:
        """What plans are ranked by."""
        return (self.result.time_us or 0) * self.penalty


class PlanSearch:
    """Tries whole plans for one example. Dynamo traces the model once for all of them."""

    def __init__(
        self, log: SearchLog, workload: Workload, device: torch.device, runner: Runner
    ) -> None:
        self._log, self._workload, self._device, self._runner = log, workload, device, runner
        self.state, self.tracer, self.entries = Snapshot(workload.fn), Tracer(), list[Entry]()
        self._tuned = attach(sharing_state(workload.fn), runner)
        self._layouts: Layouts = ()
        self._memory = PeakMemory(workload, device)
        self._tried: set[ExamplePlan] = set()

    def program(
        self, sites: Sequence[SitePlan], *call_rewrites: CallRewrite, blocks: Blocks = ()
    ) -> Program:
        """Returns a program that nothing has been built for yet."""
        shapes = shapes_of(self._workload)
        plan = ExamplePlan(
            input_shapes=shapes,
            call_rewrites=call_rewrites,
            blocks=blocks,
            sites=tuple(sites),
            output_layouts=self._layouts,
        )
        return Program(plan, bool(self._workload.pass_), refuse, self.tracer)

    def call(self, program: Program | None, forward_only: bool = False) -> Call:
        """Returns a call of the model, under this program or as it was written."""
        self.state.restore()
        pass_ = None if forward_only else self._workload.pass_
        workload = replace(
            self._workload, inputs=copy_of_inputs(self._workload.inputs), pass_=pass_
        )
        if not program:
            return call_of(workload.fn, workload)
        call, programs = call_of(self._under(program), workload), self._runner.programs

        def under_program() -> Any:
            programs[program.plan.input_shapes] = program
            return call()

        return under_program

    def trace(self, blocks: Blocks = ()) -> list[LayerMatch]:
        """Has Dynamo trace a call for inference, and returns a match for each layer in it."""
        call = self.call(self.program([], "dynamo", blocks=blocks))
        call()  # A model's first call may differ from the later ones.
        traced, runs = call(), self.tracer.runs
        # The call that was just made had the layouts of any earlier trace already.
        self._layouts += missed_layouts(traced, self.call(None)())
        graphs = [(region.aten_graph(blocks), count) for region, count in runs.items()]
        return [match for graph, count in graphs if graph for match in find_layers(graph) * count]

    def weights_us(self, program: Program) -> float | None:
        """Times the part of each call that prepares the weights, where a graph has such a part."""
        self.call(program)()
        parts = [region.weights_part(program.plan) for region in self.tracer.runs.elements()]
        if not (calls := [*filter(None, parts)]):
            return None
        return LayerTimer(self._log.clock, self._device)(
            lambda: [it() for it in calls], ["weights"]
        )

    def run_try(
        self,
        name: str,
        program: Program,
        choices: Choices,
        check: CallCheck,
        limit_s: float,
        fits: bool,
    ) -> Entry | None:
        """Checks and times a plan, unless it has been tried or no longer `fits` the budget."""
        plan = program.plan
        if plan.changes_nothing or (plan in self._tried and name != RECIPE):
            return None
        self._tried.add(plan)

        def measure(record: Try) -> None:
            self.tracer.compiling_calls = 0
            call = self._warm(program)
            record.relative_error = check.error(self._under(program))
            if is_deterministic() and not check.repeats_exactly(self._under(program)):
                raise WrongResult("two calls from the same state differ")
            record.time_us = 1e6 * quick_seconds(self._log.clock, call, self._device, names)

        names = [name, *plan.call_rewrites, *plan.blocks]
        limit_s += COMPILE_LIMIT_S if plan.call_rewrites else 0
        result = self._log.run_try(None, names, measure, limit_s, fits)
        program.release_graphs()
        if not (result and result.outcome == "slower"):
            return None
        self.entries.append(Entry(program, choices, result))
        return self.entries[-1]

    def best_us(self, call_s: float) -> float:
        """Returns the cost of the best plan so far, or of the original."""
        return min([1e6 * call_s, *(entry.cost_us for entry in self.entries)])

    def race(self, record: Tuning, call_s: float) -> Entry | None:
        """Races the finalists against the original, and returns the winner, if one gains."""
        ranked = sorted(self.entries, key=lambda entry: entry.cost_us)
        if not ranked or ranked[0].cost_us > HOPELESS * 1e6 * call_s:
            return None
        self._log.announce("racing the best against the original")
        recipe = next((it for it in ranked if it.result.rewrites[0] == RECIPE), None)
        rival = next((it for it in ranked if it.result.rewrites[0] != RECIPE), None)
        close = [it for it in ranked[:2] if it.cost_us <= _CLOSE * ranked[0].cost_us]
        # One disturbed timing must not decide between the recipe and the best other plan.
        hopeful = [it for it in (rival, recipe) if it and it.cost_us < HOPELESS * ranked[0].cost_us]
        finalists = [*dict.fromkeys([*close, *hopeful])]
        try:
            sides = [Side(self.call(None), [], call_s), *map(self._side, finalists)]
            outcome = race(sides, self._device, self._log)
        except (torch.OutOfMemoryError, Unusable):
            finalists[-1].result.reason = "it does not fit in memory beside the original"
            self.entries.remove(finalists[-1])
            outcome = None
        for entry in finalists:
            entry.program.release_graphs()
        if not outcome:  # The error's frames have let go of their memory only now.
            return self.race(record, call_s)
        times_us = [1e6 * seconds for seconds in outcome.medians_s]
        record.original_us, record.tuned_us = times_us[0], times_us[outcome.best]
        record.gain, record.noise = times_us[0] / times_us[outcome.best], outcome.noise
        if recipe in finalists:
            record.recipe_us = times_us[1 + finalists.index(recipe)]
        best = finalists[outcome.best - 1]
        if not outcome.won:
            best.result.reason = "no gain beyond the noise"
        return best if outcome.won else None

    def peak_memory(self, program: Program | None) -> int | None:
        """Returns the most memory that one call takes, with what its CUDA graphs keep."""
        call = self._warm(program) if program else self.call(None)
        gc.collect()  # Otherwise what the tries left behind could be freed during the call.
        self._memory.start()
        if self._device.type == "cuda":
            call()
        peak_bytes = self._memory.read_bytes(call)
        return peak_bytes and peak_bytes + (kept_bytes(program) if program else 0)

    def forward_us(self, entry: Entry | None) -> float:
        """Times the forward pass of a training step by itself."""
        call = self.call(entry.program if entry else None, forward_only=True)
        call()
        name = entry.result.rewrites if entry else []
        return 1e6 * quick_seconds(self._log.clock, call, self._device, name)

    def _side(self, entry: Entry) -> Side:
        result = entry.result
        return Side(
            self._warm(entry.program), result.rewrites, 1e-6 * (result.time_us or 0), entry.penalty
        )

    def _warm(self, program: Program) -> Call:
        """Returns a call that has been compiled and captured. Raises if it goes on changing."""
        call = self.call(program)
        for _ in range(2 if program.plan.call_rewrites else 1):
            call()
        if program.plan.call_rewrites:
            compiling_calls = self.tracer.compiling_calls
            call()
            if self.tracer.compiling_calls > compiling_calls:
                raise Unusable("the model changes on every call, and would be compiled again")
            graphs = [it for it in program.graphed if it.graphs]
            if "cuda_graph" in program.plan.call_rewrites and not graphs:
                reasons = "; ".join(sorted({it.failure for it in program.graphed}))
                raise Unusable(f"no CUDA graph could be captured, since {reasons}")
        return call

    def _under(self, program: Program) -> Any:
        self._runner.use(program)
        program.on_fallback = refuse
        return self._tuned


def missed_layouts(traced: Any, as_written: Any) -> Layouts:
    """Returns the layouts in which a call's outputs differ from those of the traced call."""
    pairs = enumerate(zip(tensors_in(traced), tensors_in(as_written), strict=False))
    return tuple(
        (index, tuple(y.shape), torch.empty_like(y, device="meta").stride())
        for index, (ours, y) in pairs
        if y.layout == torch.strided and ours.squeeze().stride() != y.squeeze().stride()
    )


def kept_bytes(program: Program) -> int:
    """Returns what a program's CUDA graphs keep between calls, beside their pools."""
    return sum(it.kept_bytes for each in program.graphed for it in each.graphs.values())


def refuse(how: str, why: str) -> None:
    """Fails a try that falls back. But a model may have some graphs that cannot be captured."""
    if "CUDA graph" not in how:
        raise Unusable(why)
