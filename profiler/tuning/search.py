"""Tunes one workload: its layers one by one, then whole plans, then a race with the original."""

import gc
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch

from profiler.errors import summarise
from profiler.measure.check import tolerance_of
from profiler.measure.probe import Probe
from profiler.measure.timing import time_one
from profiler.runs.records import Environment
from profiler.runs.tuning import Try, Tuning
from profiler.tuning.call_check import CallCheck
from profiler.tuning.candidates import Steps, convolves, spelled
from profiler.tuning.emitting import emit
from profiler.tuning.layer_search import LayerSearch, distinct_layers, plans
from profiler.tuning.ledger import Ledger, Wrong
from profiler.tuning.obstacles import checked_capture, on_one_card
from profiler.tuning.racing import LEAST_GAIN, quick_seconds, race
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.runtime.applying import Rewritten, Wrapper, wrapped
from profiler.tuning.runtime.capture import tensors_of
from profiler.tuning.runtime.matching import find_sites, op_name
from profiler.tuning.runtime.rewiring import rewire
from profiler.workload.building import autocasting, is_out_of_memory
from profiler.workload.passes import call_of
from profiler.workload.scenario import Skip, Workload
from profiler.workload.variants import Fix

_BUDGET, _BUDGET_PER_LAYER, _LARGEST_BUDGET = 18, 2, 120  # seconds, by default
_LONGEST_TRY, _SLOWEST_TRY = 10, 30  # seconds, plus this many calls of the original
_HOPELESS = 1.5  # times the original's time; a race would only spend more
# A host's speed drifts between runs, so a call that needs this share of its time to launch its
# kernels must be that much faster than one that does not.
_NEARLY_HOST_BOUND, _HOST_HANDICAP = 0.6, 1.15
_AS_WRITTEN = "layers as written"

Choice = tuple[str, tuple[Wrapper, ...]]  # the name of a plan, and the rewrites of the whole call


class Winner(NamedTuple):
    fn: Callable[..., Any]
    fix: Fix


def tune_workload(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    ledger: Ledger,
    allow: str | None,
    budget: float | None,
) -> Winner:
    """Raises `Skip`, with the reason, for a workload that cannot be tuned."""
    if workload.pass_:
        raise Skip("tuning is for inference only, and this case runs with autograd on")
    with torch.no_grad():
        call_of(workload.fn, workload)()  # if this fails, the fault is not tuning's
        try:
            search = _Search(workload, device, environment, ledger, allow, budget)
        except (ValueError, RuntimeError, TypeError) as error:
            if isinstance(error, torch.AcceleratorError) or is_out_of_memory(error):
                raise
            cause = error if type(error) is ValueError else summarise(error)
            raise Skip(f"it cannot be tuned, since {cause}") from None
        return search.run()


class _Search:
    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        environment: Environment,
        ledger: Ledger,
        allow: str | None,
        budget: float | None,
    ) -> None:
        self.workload, self.device, self.env, self.ledger = workload, device, environment, ledger
        ledger.announce("capturing the graph")
        self.captured = checked_capture(workload)
        self.sites = find_sites(self.captured.graph)
        self.convolutions = sum(
            "convolution" in op_name(n) for n in self.captured.graph.graph.nodes
        )
        self.layers = distinct_layers(self.sites)
        usual = min(_BUDGET + _BUDGET_PER_LAYER * len(self.layers), _LARGEST_BUDGET)
        ledger.budget = budget or usual
        self.record = Tuning(allow=allow, budget_s=ledger.budget)

        self.original = call_of(workload.fn, workload)
        seconds = self.seconds = quick_seconds(self.original, device)
        self.limit = min(_LONGEST_TRY, ledger.budget / 2) + _SLOWEST_TRY * seconds
        self.tf32 = device.type == "cuda" and environment.any_tf32
        values = tensors_of([node.meta.get("val") for node in self.captured.graph.graph.nodes])
        dtypes = {value.dtype for value in values} | {getattr(torch, allow or "float64")}
        self.check = CallCheck(workload, seconds, max(tolerance_of(d, self.tf32) for d in dtypes))
        self.probe = Probe(workload, device)
        self.record.original_memory_bytes = self._peak_memory(workload.fn)
        self.plans: dict[str, dict[str, Steps]] = {}
        self.results: dict[Choice, Try] = {}
        self.host_bound: set[Choice] = set()

    def run(self) -> Winner:
        record, env, on_gpu = self.record, self.env, self.device.type == "cuda"
        convolutions = self.convolutions
        if left := convolutions - len(self.sites):
            record.notes.append(
                f"Left as written: {left} of {convolutions} convolutions, whose weights come from "
                "the inputs or which use a library's own op."
            )
        may_benchmark = on_gpu and not (env.cudnn_benchmark or env.deterministic)
        benchmark: list[Wrapper] = [cudnn_benchmark] if may_benchmark else []
        timed_under = [*benchmark, cuda_graph] if on_gpu else []
        LayerSearch(self.ledger, timed_under, record.allow, self.tf32, self.limit).run(self.layers)
        self.plans = plans(self.layers) | {_AS_WRITTEN: {}}
        self._try_whole((*benchmark, *[cuda_graph] * on_one_card(self.captured)))

        self.ledger.announce("racing the best against the original")
        winner = Winner(self.workload.fn, Fix(record))
        plan: dict[str, Steps] = {}
        if (choice := self._best()) and (confirmed := self._confirm(choice)):
            winner, plan = confirmed, self.plans[choice[0]]
        for layer in self.layers:
            layer.settle(plan.get(layer.name, ()))
        record.tries, record.untried = [*self.ledger.tries.values()], self.ledger.untried
        record.seconds = self.ledger.spent
        return winner

    def _try_whole(self, wrappers: tuple[Wrapper, ...]) -> None:
        """Each plan with all the wrappers, then the best plan with fewer."""
        for name in self.plans:
            self._try(name, wrappers)
        name, _ = self._best() or (next(iter(self.plans)), ())
        for fewer in dict.fromkeys([wrappers[:1], wrappers[1:], ()]):
            self._try(name, fewer)

    def _try(self, name: str, wrappers: tuple[Wrapper, ...]) -> None:
        plan = self.plans[name]
        replaced = sum(not convolves(plan.get(str(site.layer), ())) for site in self.sites)
        if replaced == self.convolutions:
            wrappers = tuple(each for each in wrappers if each is not cudnn_benchmark)
        if not (plan or wrappers):
            return
        choice = name, wrappers

        def measure(record: Try) -> None:
            tuned, _ = self._build(choice)
            record.relative_error = self.check.error(tuned)
            call = call_of(tuned, self.workload)
            if [y.stride() for y in tensors_of(call())] != self.captured.strides:
                raise Wrong("its outputs have another layout")
            record.time_us = 1e6 * quick_seconds(call, self.device)
            if 1e6 * time_one(call, self.device)[1] > _NEARLY_HOST_BOUND * record.time_us:
                self.host_bound.add(choice)

        rewrites = [name, *spelled((wrapper,) for wrapper in wrappers)]
        limit = self.limit * (2 + len(self.layers) / 5)
        until = 1 if self.results else inf  # what the layers found is not thrown away
        record = self.ledger.attempt(None, rewrites, measure, limit, until)
        if record and record.outcome == "slower":
            self.results[choice] = record

    def _best(self) -> Choice | None:
        """A wrapper must earn its place."""

        def cost(choice: Choice) -> float:
            handicap = LEAST_GAIN ** len(choice[1]) * _HOST_HANDICAP ** (choice in self.host_bound)
            return (self.results[choice].time_us or inf) * handicap

        return min(self.results, key=cost, default=None)

    def _build(self, choice: Choice) -> tuple[Rewritten, int]:
        """With the bytes that it keeps between calls, apart from a CUDA graph's pool."""
        name, wrappers = choice
        captured, workload = self.captured, self.workload
        graph = rewire(captured, self.sites, self.plans[name])
        run = wrapped(graph.forward, wrappers, captured.examples)
        with autocasting(workload):
            tuned = Rewritten(workload.fn, workload.inputs, captured, run)
        nodes = [node for node in graph.graph.nodes if node.op in ("get_attr", "call_module")]
        parts = [getattr(graph, node.target) for node in nodes]
        held = tensors_of([part if torch.is_tensor(part) else vars(part) for part in parts])
        held += captured.examples * (cuda_graph in wrappers)
        return tuned, sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())

    def _confirm(self, choice: Choice) -> Winner | None:
        record, start = self.record, self.ledger.spent
        if (self.results[choice].time_us or 0) > 1e6 * self.seconds * _HOPELESS:
            return None
        tuned, held = self._build(choice)
        build_seconds = self.ledger.spent - start
        error = self.check.error(tuned)
        result = race(self.original, call_of(tuned, self.workload), self.device)
        record.original_us, record.tuned_us = 1e6 * result.original, 1e6 * result.tuned
        record.gain, record.noise = result.original / result.tuned, result.noise
        if not result.won:
            self.results[choice].reason = "no gain beyond the noise"
            return None
        plan = self.plans[choice[0]]
        record.kept_original, record.rewrites = False, self.results[choice].rewrites[1:]
        benchmarked = cudnn_benchmark in choice[1]
        record.layers = [it.record(plan.get(it.name, ()), benchmarked) for it in self.layers]
        record.relative_error, record.reference = error, self.check.reference
        record.tuned_memory_bytes = (self._peak_memory(tuned) or 0) + held
        self.results[choice].outcome = "won"
        source = emit(record, self.env, self.workload, plan, choice[1], self.check.tolerance)
        return Winner(tuned, Fix(record, source, held, build_seconds))

    def _peak_memory(self, fn: Callable[..., Any]) -> int | None:
        call = call_of(fn, self.workload)
        gc.collect()  # or what the tries left behind could be freed during the call
        self.probe.reset()
        self.probe.run(call)
        return self.probe.peak_memory(call)
