"""Tries the candidates of each distinct layer once, and turns the results into a few plans."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.fx import Node

from profiler.measure.check import tolerance_of
from profiler.runs.tuning import Try, TunedLayer
from profiler.tuning.candidates import Steps, candidates, spelled, uses, without_fusion
from profiler.tuning.layer_check import converted, entered, layer_error
from profiler.tuning.ledger import Ledger, Wrong
from profiler.tuning.racing import LEAST_GAIN, layer_seconds
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.bias import bias_as_channel
from profiler.tuning.rewrites.folding import fold_height
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.runtime.applying import Wrapper
from profiler.tuning.runtime.layer import Layer, rewritten
from profiler.tuning.runtime.matching import Site
from profiler.tuning.runtime.rewiring import restride

_SHARE_OF_BUDGET = 0.7
_TF32_ERROR = 5e-5  # float32's rounding is well below this, and TF32's well above
_HOPELESS = 4  # times a layer's best; no saved conversion makes up for that
# These copy even between channels-last layers.
_COPYING = {bias_as_channel, pad_channels, fold_height, lower_precision}


@dataclass
class Distinct:
    """The sites of one distinct layer, and how its candidates did."""

    sites: list[Site]
    results: dict[Steps, Try] = field(default_factory=dict)  # those that ran, and are right

    @property
    def name(self) -> str:
        return str(self.sites[0].layer)

    def cost(self, steps: Steps, converting: bool) -> float:
        """A site that another of them feeds converts nothing."""
        alone, with_conversions = self.results[steps].time_us, self.results[steps].converted_us
        assert alone and with_conversions
        lasts = {site.last for site in self.sites}
        ends = sum(site.operands[0] not in lasts for site in self.sites)
        return len(self.sites) * alone + converting * ends * max(with_conversions - alone, 0)

    @property
    def hopeful(self) -> list[Steps]:
        times = {steps: self.cost(steps, converting=False) for steps in self.results}
        return [steps for steps in times if times[steps] <= _HOPELESS * min(times.values())]

    def settle(self, kept: Steps) -> None:
        if kept in self.results:
            self.results[kept].outcome = "won"
        fastest = min(self.results.values(), key=lambda each: each.time_us or 0, default=None)
        if fastest and fastest.outcome != "won":
            fastest.reason = "fastest alone, but not in the whole call"

    def record(self, steps: Steps, benchmarked: bool) -> TunedLayer:
        before, after = (self.results.get(s, Try(layer=None, rewrites=[])) for s in ((), steps))
        layer, error = self.sites[0].layer, after.relative_error
        kept_float32 = layer.weight.dtype == torch.float32 and not uses(steps, {lower_precision})
        could_move = layer.weight.is_cuda and kept_float32
        could_move &= (before.relative_error or 0) < _TF32_ERROR
        if could_move and benchmarked:  # which can pick another kernel than the one checked
            error = layer_error(layer, _benchmarked(rewritten(layer, steps)))
        return TunedLayer(
            layer=self.name,
            count=len(self.sites),
            rewrites=spelled(steps),
            original_us=before.time_us,
            tuned_us=after.time_us,
            relative_error=error,
            moved_to_tf32=could_move and (error or 0) > _TF32_ERROR,
        )


def distinct_layers(sites: Sequence[Site]) -> list[Distinct]:
    groups = defaultdict(list)
    for site in sites:
        groups[str(site.layer)].append(site)
    return [Distinct(group) for group in groups.values()]


@dataclass
class LayerSearch:
    ledger: Ledger
    wrappers: Sequence[Wrapper]  # under which a layer is timed
    allow: str | None
    tf32: bool
    limit: float  # seconds for one try

    def run(self, layers: Sequence[Distinct]) -> None:
        """Every layer gets its first candidate. After that, costlier layers get theirs sooner."""
        for layer in layers:
            self._try(layer, ())
        layers = [layer for layer in layers if layer.results]
        queue = [
            ((rank > 0, (rank + 1) / layer.cost((), False)), layer, steps)
            for layer in layers
            for rank, steps in enumerate(candidates(layer.sites[0].layer, self.allow))
            if steps != ((contiguous,),) or not _is_contiguous(layer.sites[0])
        ]
        for _, layer, steps in sorted(queue, key=lambda entry: entry[0]):
            self._try(layer, steps)
        for layer in layers:
            best = min(layer.results, key=partial(layer.cost, converting=False))
            self._try(layer, without_fusion(best))

    def _try(self, layer: Distinct, steps: Steps) -> None:
        measure = partial(self._measure, layer, steps)
        record = self.ledger.attempt(
            layer.name, spelled(steps), measure, self.limit, _SHARE_OF_BUDGET
        )
        if record and record.outcome == "slower":
            layer.results[steps] = record

    def _measure(self, layer: Distinct, steps: Steps, record: Try) -> None:
        site = layer.sites[0]
        candidate, device = rewritten(site.layer, steps), site.layer.weight.device
        operands = [_random_like(node, device) for node in site.operands]
        held = list(map(entered, operands, (candidate.takes, candidate.gives)))
        strides = site.last.meta["val"].stride()

        def micros(call: Callable[[], object]) -> float:
            return 1e6 * layer_seconds(call, device, self.wrappers)

        lower = getattr(torch, self.allow or "float64")
        allowed = max(tolerance_of(t, self.tf32) for t in (site.layer.weight.dtype, lower))
        for original in dict.fromkeys(each.layer for each in layer.sites):  # each set of weights
            ours = candidate if original is site.layer else rewritten(original, steps)
            error = layer_error(original, ours)
            record.relative_error = max(record.relative_error or 0, min(error, 1e9))
            if not error <= allowed:
                raise Wrong(f"relative error {error:.2g}, tolerance {allowed:g}")
        record.time_us = record.converted_us = micros(lambda: candidate(*held))
        if steps:
            record.converted_us = micros(lambda: restride(converted(candidate, operands), strides))


def plans(layers: Sequence[Distinct]) -> dict[str, dict[str, Steps]]:
    """Layers that are best alone need not be best together, so there are three bets."""

    def plan(only_last: bool, converting: Callable[[Steps], bool]) -> dict[str, Steps]:
        chosen = {}
        for layer in layers:
            pool = [s for s in layer.hopeful if uses(s, {channels_last})] if only_last else []
            costs = {
                steps: layer.cost(steps, converting(steps)) * (LEAST_GAIN if steps else 1)
                for steps in pool or layer.results
            }
            if steps := min(costs, key=costs.__getitem__, default=()):
                chosen[layer.name] = steps
        return chosen

    bets = {
        "each layer at its best": plan(False, lambda steps: True),
        "channels last throughout": plan(True, lambda steps: uses(steps, _COPYING)),
        "the fastest forms throughout": plan(True, lambda steps: False),
    }
    first = {tuple(plan.items()): name for name, plan in reversed(bets.items())}
    return {name: plan for name, plan in bets.items() if plan and name in first.values()}


def _benchmarked(layer: Layer) -> Layer:
    def compute(_: Layer, x: torch.Tensor, z: torch.Tensor | None) -> torch.Tensor:
        return cudnn_benchmark(lambda x: [layer(x, z)], [x])(x)[0]

    return replace(layer, compute=compute)


def _is_contiguous(site: Site) -> bool:
    values = [site.layer.weight, *(node.meta["val"] for node in site.operands)]
    return all(value.is_contiguous() for value in values)


def _random_like(node: Node, device: torch.device) -> torch.Tensor:
    seen = node.meta["val"]
    values = torch.randn(seen.shape, dtype=seen.dtype, device=device)
    return values if 0 in seen.stride() else restride(values, seen.stride())
