"""Tunes for the sizes between the examples'. It counts what a library spends on each new size."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from typing import NamedTuple

import torch

from profiler.runs.tuning import Try, Tuning
from profiler.tuning.checks.call_check import CallCheck, settle_model, wider_dtypes
from profiler.tuning.copies import copy_of_inputs
from profiler.tuning.plan import BlockName, CallRewrite, ExamplePlan, Layouts, SitePlan
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.any_size import calls_in
from profiler.tuning.runtime.any_size_pass import AnySizeRegion
from profiler.tuning.runtime.blocks import replace_blocks
from profiler.tuning.runtime.in_place import attach, sharing_state
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.nodes import copy_of_graph
from profiler.tuning.runtime.preparing import at_any_size
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.any_size_layers import AnySizeLayers, first_call_cost_us
from profiler.tuning.search.blocks import WithBlocks, blocks_in, suitable
from profiler.tuning.search.coverage import calls_outside
from profiler.tuning.search.layer_group import (
    LayerGroup,
    groups_of_calls,
    groups_of_matches,
)
from profiler.tuning.search.log import COMPILE_LIMIT_S, SearchLog, default_budget_s
from profiler.tuning.search.plan_search import RECIPE, Blocks, missed_layouts, refuse
from profiler.tuning.search.proposals import Choices
from profiler.tuning.search.race import Side, race
from profiler.tuning.search.timing import HOPELESS, MIN_GAIN, quick_seconds
from profiler.tuning.search.tries import may_compile
from profiler.tuning.sizes import Sizes
from profiler.tuning.snapshot import Snapshot
from profiler.tuning.survey import Survey, survey
from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Workload

_FEW_SIZES = 128  # A program soon knows each of so few sizes, so a new one's cost does not count.
_STEPS = (1, 2, 4, 8, 16, 32, 64)  # A model may need its sizes to be multiples of one of these.
_PROBES, _NEW_SIZES_OF_A_CALL = 4, 5


class _Entry(NamedTuple):
    """A whole plan that ran and is right."""

    program: Program
    result: Try
    choices: Choices


class AnySizeSearch:
    """`why_uncompiled` rules out every plan that needs Dynamo."""

    def __init__(
        self,
        workload: Workload,
        sizes: Sizes,
        device: torch.device,
        log: SearchLog,
        record: Tuning,
        runner: Runner,
        why_uncompiled: str,
    ) -> None:
        self._workload, self._sizes, self._device, self._log = workload, sizes, device, log
        self._record, self._runner, self._why_uncompiled = record, runner, why_uncompiled
        self._counts_new_sizes = sizes.count > _FEW_SIZES
        self._taken = list[Workload]()
        self._layouts: Layouts = ()
        log.compiles_for_free = device.type == "cuda" and not record.budget_s

    def run(self) -> Program | None:
        """Completes the record, and returns the winner unless the original is kept."""
        fn = self._workload.fn
        settle_model(self._workload, lambda: survey(self._workload))
        self._state, self._tuned = Snapshot(fn), attach(sharing_state(fn), self._runner)
        try:
            self._new = self._sizes_that_it_takes()
            with at_any_size(self._runner):
                return self._search()
        except torch.OutOfMemoryError:
            self._record.notes.append("The search ran out of memory.")
            return None
        finally:
            self._state.restore()

    def _search(self) -> Program | None:
        log, record = self._log, self._record
        self._known, *others = *self._taken, replace(self._workload, inputs=self._sizes.largest())
        found = survey(self._known)
        log.budget_s = record.budget_s or log.elapsed_s + default_budget_s(len(found.sites), False)
        log.announce("timing the original at new sizes")
        original = Try(layer=None, rewrites=[])
        self._time(original, lambda workload: self._call(None, workload))
        record.original_us, record.original_new_size_us = original.time_us, original.new_size_us
        log.require_time(5e-6 * (original.time_us or 0), "checking the call")
        with log.clock.turn():
            wider = wider_dtypes(found.dtypes)
            self._check = CallCheck(self._known, self._state, self._device, found.dtypes, wider)
            other = others and CallCheck(others[0], self._state, self._device, found.dtypes, wider)
            self._other_check = other or None
        if why := self._why_uncompiled or self._check.why_blind:
            record.notes.append(f"No plan was compiled, since {why}.")
        compiles = not why and may_compile(log, record)
        entries, counts = self._try_plans(found, compiles)
        if not entries:
            return None
        self._counts_new_sizes &= all(
            it.new_size_us for it in (original, *(it.result for it in entries))
        )
        winner = self._race(original, entries)
        for entry in entries:
            entry.program.release_graphs()
        if not winner:
            return None
        program, best, choices = winner
        best.outcome, record.kept_original = "won", False
        record.rewrites, record.relative_error = [*program.plan.call_rewrites], best.relative_error
        record.blocks = {name: counts[name] for name in program.plan.blocks}
        record.reference = self._check.reference_name
        record.layers = [it.mark_winner(steps) for it, steps in choices.items()]
        return program

    def _try_plans(self, found: Survey, compiles: bool) -> tuple[list[_Entry], Counter[BlockName]]:
        """Returns the plans that ran and are right, and how many blocks of each kind there are."""
        layers = AnySizeLayers(self._log, self._device, self._counts_new_sizes)
        in_graphs, runs = self._trace(()) if compiles else ([], Counter())
        outside = calls_outside(found, in_graphs)
        calls = Counter({key: count for key, count in outside.items() if key[1] == Pass.OUTPUT})
        groups, counts = [*in_graphs, *groups_of_calls(calls, "{layer}")], blocks_in(runs)
        blocks = WithBlocks()
        if names := suitable([*counts], compiles, self._record.training):
            blocks = WithBlocks.of(names, self._layers_under(names, runs), groups)
        layers.search([*groups, *blocks.new_groups])

        alone, joined = {it: layers.best_alone(it) for it in groups}, layers.best_together(groups)
        recipe = {it: it.channels_last_steps() for it in groups}
        plans: list[tuple[str, Choices, bool, Blocks]] = []
        if any(alone.values()):
            plans.append(("each layer by itself", alone, False, ()))
        if blocks.groups:
            choices = layers.best_together(blocks.groups)
            plans.append(("blocks and layers chosen for the compiler", choices, True, blocks.names))
        if compiles and joined != recipe:
            plans.append(("layers chosen for the compiler", joined, True, ()))
        if compiles:
            plans.append((RECIPE, recipe, True, ()))
        entries = []
        for name, choices, is_compiled, names in plans:
            sites = [
                it.site_plan(steps, alone.get(it, ()), it.channels_last_steps())
                for it, steps in (joined | choices).items()
            ]
            if tried := self._try_plan(name, sites, is_compiled, names):
                entries.append(_Entry(*tried, choices))
        return entries, counts

    def _trace(self, blocks: Blocks) -> tuple[list[LayerGroup], Counter[AnySizeRegion]]:
        """Returns the layers in Dynamo's graphs for inference, and the runs of all its graphs."""
        self._log.announce(f"tracing the model{' with its blocks rewritten' if blocks else ''}")
        program, forward = self._program([], ("dynamo",), blocks), replace(self._known, pass_=None)
        try:
            with self._log.compiling():
                for _ in range(2):  # A model's first call may differ from the later ones.
                    traced = self._call(program, forward)()
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception:  # Each compiled plan's try will fail with this reason.
            return [], Counter()
        runs = program.tracer.runs
        self._layouts += missed_layouts(traced, self._call(None, forward)())
        graphs = [(it.aten_graph, count) for it, count in runs.items() if it.aten_graph]
        return groups_of_matches(it for graph, n in graphs for it in find_layers(graph) * n), runs

    def _layers_under(self, blocks: Blocks, runs: Counter[AnySizeRegion]) -> list[LayerGroup]:
        if not self._record.training:
            return self._trace(blocks)[0]
        graphs = (replace_blocks(copy_of_graph(it.as_written), blocks) for it in runs.elements())
        calls = Counter((call, Pass.OUTPUT) for it in graphs for call in calls_in(it))
        return groups_of_calls(calls, "{layer}")

    def _race(self, original: Try, entries: Sequence[_Entry]) -> _Entry | None:
        """Races the likely plans at the known size, and adds what a new size has cost each.

        These calls have no CUDA graph, so one timing of them can be far off on a busy host.
        """
        self._log.announce("racing the best against the original")
        least_us, record = min(self._cost_us(it.result) for it in entries), self._record
        finalists = [it for it in entries if self._cost_us(it.result) < HOPELESS * least_us]
        pairs = [(original, None), *((it.result, it.program) for it in finalists)]
        sides = [
            Side(self._call(each, self._known), it.rewrites, 1e-6 * (it.time_us or 0))
            for it, each in pairs
        ]
        outcome = race(sides, self._device, self._log)
        for (result, _), seconds in zip(pairs, outcome.medians_s, strict=True):
            if result.new_size_us:
                result.new_size_us += 1e6 * seconds - (result.time_us or 0)
            result.time_us = 1e6 * seconds
        best = (winner := min(finalists, key=lambda it: self._cost_us(it.result))).result
        record.original_us, record.original_new_size_us = original.time_us, original.new_size_us
        record.tuned_us, record.tuned_new_size_us = best.time_us, best.new_size_us
        record.gain, record.noise = self._cost_us(original) / self._cost_us(best), outcome.noise
        return winner if record.gain > MIN_GAIN + outcome.noise else None

    def _sizes_that_it_takes(self) -> Iterator[Workload]:
        """Returns calls at new sizes, with the finest spacing that the model takes.

        If it takes none, or if none lies between the examples', there are no such calls.
        """
        for step in _STEPS:
            calls = (replace(self._workload, inputs=it) for it in self._sizes.between(step))
            probes = [*islice(calls, _PROBES)]
            if all(map(self._takes, probes)):
                self._taken = probes
                return calls
        return iter(())

    def _takes(self, workload: Workload) -> bool:
        """Returns whether the model as written runs on these inputs."""
        try:
            self._call(None, replace(workload, pass_=None))()
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception:
            return False
        return True

    def _program(
        self, sites: Sequence[SitePlan], rewrites: tuple[CallRewrite, ...], blocks: Blocks
    ) -> Program:
        plan = ExamplePlan(
            input_shapes=(),
            call_rewrites=rewrites,
            blocks=blocks,
            sites=tuple(sites),
            output_layouts=self._layouts,
        )
        return Program(plan, self._record.training, refuse, any_size=True)

    def _call(self, program: Program | None, workload: Workload) -> Call:
        self._state.restore()
        workload = replace(workload, inputs=copy_of_inputs(workload.inputs))
        if not program:
            return call_of(workload.fn, workload)
        call = call_of(self._tuned, workload)

        def under_program() -> object:
            self._runner.any_size = program
            return call()

        return under_program

    def _cost_us(self, result: Try) -> float:
        return (self._counts_new_sizes and result.new_size_us) or result.time_us or 0

    def _time(self, result: Try, call_for: Callable[[Workload], Call]) -> None:
        """Times a call at the known size, and adds what first calls at new sizes take longer."""
        (call := call_for(self._known))()
        result.time_us = 1e6 * quick_seconds(self._log.clock, call, self._device, result.rewrites)
        costs_us = []
        for workload in islice(self._new, _NEW_SIZES_OF_A_CALL):
            try:
                call = call_for(workload)
                costs_us.append(
                    first_call_cost_us(self._log.clock, call, self._device, result.rewrites)
                )
            except Exception:
                if self._takes(workload):
                    raise
        if costs_us:  # Otherwise no new size was left, and its time stays unknown.
            result.new_size_us = result.time_us + max(median(costs_us), 0)

    def _try_plan(
        self, name: str, sites: Sequence[SitePlan], is_compiled: bool, blocks: Blocks
    ) -> tuple[Program, Try] | None:
        rewrites: tuple[CallRewrite, ...] = ("dynamo", "inductor") if is_compiled else ()
        program = self._program(sites, rewrites, blocks)

        def measure(result: Try) -> None:
            with self._log.compiling():
                for _ in range(2):  # A model's first call may differ from the later ones.
                    self._call(program, self._known)()
            compiling_calls = program.tracer.compiling_calls
            with self._log.clock.turn():
                result.relative_error = self._check.error(self._tuned)
                if self._other_check:  # A plan may have the known size compiled in.
                    self._other_check.error(self._tuned)
                self._time(result, partial(self._call, program))
            if program.tracer.compiling_calls > compiling_calls + 1:
                raise Unusable("it is compiled again for new sizes")

        fits = self._log.compiles_for_free or self._log.has_time(0, share=1)
        result = self._log.run_try(None, [name, *rewrites, *blocks], measure, COMPILE_LIMIT_S, fits)
        return (program, result) if result and result.outcome == "slower" else None
