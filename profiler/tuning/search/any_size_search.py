"""Tunes for the sizes between the examples'. It counts what a library spends on each new size."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from profiler.runs.tuning import Try, Tuning
from profiler.tuning.checks.call_check import CallCheck, settle_model, wider_dtypes
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.copies import copy_of_inputs
from profiler.tuning.layer import call_with_conversions, restride, transform_operands
from profiler.tuning.plan import CallRewrite, ExamplePlan, SitePlan
from profiler.tuning.rewrite import Pass, Steps, apply_steps, exact_steps, step_names
from profiler.tuning.rewrites.general import general_steps
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.any_size import calls_in
from profiler.tuning.runtime.blocks import count_blocks, replace_blocks
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.runtime.in_place import attach, sharing_state
from profiler.tuning.runtime.nodes import copy_of_graph
from profiler.tuning.runtime.preparing import at_any_size
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.blocks import WithBlocks, suitable
from profiler.tuning.search.generated import compile_side_by_side, tries_generated_kernels
from profiler.tuning.search.layer_group import LayerGroup, groups_of_calls, host_cost_us
from profiler.tuning.search.log import COMPILE_LIMIT_S, TRY_LIMIT_S, SearchLog, default_budget_s
from profiler.tuning.search.plan_search import RECIPE, Blocks, refuse
from profiler.tuning.search.proposals import Choices
from profiler.tuning.search.race import Side, race
from profiler.tuning.search.timing import MIN_GAIN, LayerTimer, quick_seconds
from profiler.tuning.search.tries import may_compile
from profiler.tuning.sizes import Sizes, with_shape
from profiler.tuning.snapshot import Snapshot
from profiler.tuning.survey import survey
from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Workload

NEW_SIZE = "at a new size"  # The name of such a timing ends with this.

_FEW_SIZES = 128  # A program soon knows each of so few sizes, so a new one's cost does not count.
_STEPS = (1, 2, 4, 8, 16, 32, 64)  # A model may need its sizes to be multiples of one of these.
_PROBES, _NEW_SIZES_OF_A_LAYER, _NEW_SIZES_OF_A_CALL = 4, 3, 5
_LAYER_SHARE = 0.6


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
        self._taken, self._growths = list[Workload](), count(1)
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
        outputs = {key: calls for key, calls in found.passes.items() if key[1] == Pass.OUTPUT}
        groups = groups_of_calls(outputs, "{layer}")
        self._search_layers(groups, _LAYER_SHARE)

        alone = {it: self._best(it, converts=True) for it in groups}
        joined = {it: self._best(it, converts=False) for it in groups}
        recipe = {it: it.channels_last_steps() for it in groups}
        plans = [("each layer by itself", alone, False)] if any(alone.values()) else []
        if compiles:
            plans += [("layers chosen for the compiler", joined, True)] * (joined != recipe)
            plans.append((RECIPE, recipe, True))
        entries = list[_Entry]()

        def try_plan(name: str, choices: Choices, is_compiled: bool, blocks: Blocks = ()) -> None:
            sites = [
                it.site_plan(steps, alone.get(it, ()), it.channels_last_steps())
                for it, steps in (joined | choices).items()
            ]
            if tried := self._try_plan(name, sites, is_compiled, blocks):
                entries.append(_Entry(*tried, choices))

        for plan in plans:
            try_plan(*plan)
        graphs = entries[-1].program.tracer.graphs_of_any_size if entries else []
        counts = sum(map(count_blocks, graphs), Counter())
        if names := suitable([*counts], compiles, record.training):
            rewritten = (replace_blocks(copy_of_graph(it), names) for it in graphs)
            calls = Counter((call, Pass.OUTPUT) for it in rewritten for call in calls_in(it))
            blocks = WithBlocks.of(names, groups_of_calls(calls, "{layer}"), groups)
            self._search_layers(blocks.new_groups, share=1)
            choices = {it: self._best(it, converts=False) for it in blocks.groups}
            try_plan("blocks and layers chosen for the compiler", choices, True, names)
        if not entries:
            return None
        self._counts_new_sizes &= all(
            it.new_size_us for it in (original, *(it.result for it in entries))
        )
        program, best, choices = min(entries, key=lambda it: self._cost_us(it.result))
        if not self._wins(original, best, program):
            return None
        best.outcome, record.kept_original = "won", False
        record.rewrites, record.relative_error = [*program.plan.call_rewrites], best.relative_error
        record.blocks = {name: counts[name] for name in program.plan.blocks}
        record.reference = self._check.reference_name
        record.layers = [it.mark_winner(steps) for it, steps in choices.items()]
        return program

    def _wins(self, original: Try, best: Try, program: Program) -> bool:
        """Races the two at the known size, and adds to each what a new size has cost it."""
        self._log.announce("racing the best against the original")
        pairs, record = [(original, None), (best, program)], self._record
        sides = [
            Side(self._call(each, self._known), it.rewrites, 1e-6 * (it.time_us or 0))
            for it, each in pairs
        ]
        outcome = race(sides, self._device, self._log)
        for (result, _), seconds in zip(pairs, outcome.medians_s, strict=True):
            if result.new_size_us:
                result.new_size_us += 1e6 * seconds - (result.time_us or 0)
            result.time_us = 1e6 * seconds
        record.original_us, record.original_new_size_us = original.time_us, original.new_size_us
        record.tuned_us, record.tuned_new_size_us = best.time_us, best.new_size_us
        record.gain, record.noise = self._cost_us(original) / self._cost_us(best), outcome.noise
        return record.gain > MIN_GAIN + outcome.noise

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

    def _call(self, program: Program | None, workload: Workload) -> Call:
        self._state.restore()
        workload = replace(workload, inputs=copy_of_inputs(workload.inputs))
        if program:
            self._runner.any_size = program
        return call_of(self._tuned if program else workload.fn, workload)

    def _cost_us(self, result: Try) -> float:
        return (self._counts_new_sizes and result.new_size_us) or result.time_us or 0

    def _time(self, result: Try, call_for: Callable[[Workload], Call]) -> None:
        """Times a call at the known size, and adds what first calls at new sizes take longer."""
        (call := call_for(self._known))()
        result.time_us = 1e6 * quick_seconds(self._log.clock, call, self._device, result.rewrites)
        costs_us = []
        for workload in islice(self._new, _NEW_SIZES_OF_A_CALL):
            try:
                costs_us.append(self._first_call_cost_us(call_for(workload), result.rewrites))
            except Exception:
                if self._takes(workload):
                    raise
        if costs_us:  # Otherwise no new size was left, and its time stays unknown.
            result.new_size_us = result.time_us + max(median(costs_us), 0)

    def _first_call_cost_us(self, call: Call, name: Sequence[str]) -> float:
        with (clock := self._log.clock).turn():
            first_s = clock.seconds(call, 1, self._device, [*name, NEW_SIZE])
            return 1e6 * (first_s - clock.seconds(call, 1, self._device, name))

    def _search_layers(self, groups: Sequence[LayerGroup], share: float) -> None:
        log, with_kernels = self._log, tries_generated_kernels(self._device)
        kernels = {it: general_steps(it.layer) if with_kernels else [] for it in groups}
        with log.compiling():
            layers = (it.rewritten(steps) for it in groups for steps in kernels[it])
            compile_side_by_side(layers, log.budget_s / 2)
        options = {
            it: [(), exact_steps(it.layer, [(channels_last,)]), *kernels[it]] for it in groups
        }
        # Each layer gets its first kernel before any gets a second one.
        for ranks in (slice(3), slice(3, None)):
            for group in groups:
                wanted = dict.fromkeys(options[group][ranks])
                if wanted and log.has_time(0, share):
                    self._try_layer(group, [*wanted])
                else:
                    log.untried += len(wanted)

    def _try_layer(self, group: LayerGroup, candidates: Sequence[Steps]) -> None:
        check = LayerCheck(group.layer, Pass.OUTPUT)
        for steps in candidates:
            measure = partial(self._time_layer, group, check, steps)
            with self._log.clock.turn():
                result = self._log.run_try(
                    group.name, step_names(steps), measure, TRY_LIMIT_S, True
                )
            if result and result.outcome == "slower":
                group.results[steps] = result

    @torch.no_grad()
    def _time_layer(self, group: LayerGroup, check: LayerCheck, steps: Steps, result: Try) -> None:
        result.relative_error = min(check_steps(check, Pass.OUTPUT, steps), 1e9)
        layer, timer = apply_steps(check.layer, steps), LayerTimer(self._log.clock, self._device)
        x = check.operands()[0]
        x = x if 0 in group.site.x.strides else restride(x, group.site.x.strides)

        def bare(x: Tensor) -> Call:
            return partial(layer, *transform_operands(layer, [x]))

        def converted() -> Tensor:
            return restride(call_with_conversions(layer, [x]), group.site.y.strides)

        result.time_us = timer(bare(x), result.rewrites)
        result.converted_us = timer(converted, result.rewrites) if steps else result.time_us
        if self._counts_new_sizes:
            shapes = (
                [*x.shape[:-1], x.size(-1) + next(self._growths) % 61 + 1]
                for _ in range(_NEW_SIZES_OF_A_LAYER)
            )
            calls = (bare(with_shape(x, shape)) for shape in shapes)
            costs_us = [self._first_call_cost_us(call, result.rewrites) for call in calls]
            result.new_size_us = result.time_us + max(median(costs_us), 0)

    def _best(self, group: LayerGroup, converts: bool) -> Steps:
        """Layers of one kind share their first call at each size, so that counts once."""

        def cost_us(steps: Steps) -> float:
            result = group.results[steps]
            time_us = (result.converted_us if converts else result.time_us) or 0
            planning_us = result.new_size_us - (result.time_us or 0) if result.new_size_us else 0
            host_us = host_cost_us(self._device) * bool(converts and steps)
            return (group.count * (time_us + host_us) + planning_us) * MIN_GAIN ** len(steps)

        # Under the compiler, a layer that keeps its layout makes its neighbours convert theirs.
        usual = () if converts else group.channels_last_steps()
        options = [it for it in group.results if converts or it or not usual]
        return min(options, key=cost_us, default=usual)

    def _try_plan(
        self, name: str, sites: Sequence[SitePlan], is_compiled: bool, blocks: Blocks
    ) -> tuple[Program, Try] | None:
        rewrites: tuple[CallRewrite, ...] = ("dynamo", "inductor") if is_compiled else ()
        plan = ExamplePlan(
            input_shapes=(), call_rewrites=rewrites, blocks=blocks, sites=tuple(sites)
        )
        program = Program(plan, bool(self._workload.pass_), refuse, any_size=True)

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
