"""Checks and times the candidates of each distinct layer, and combines them into a few plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from profiler.measure.accuracy import tolerance_of
from profiler.runs.tuning import Try
from profiler.tuning.candidates import candidates, rewrites_in, step_names, without_fusion
from profiler.tuning.layer_check import call_with_conversions, layer_error, transform_operands
from profiler.tuning.layer_group import LayerGroup
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.rewiring import restride
from profiler.tuning.runtime.rewrite import Steps, apply_steps
from profiler.tuning.search_log import SearchLog, WrongResult
from profiler.tuning.timing import MIN_GAIN, layer_seconds

_BUDGET_SHARE = 0.7  # The rest of the budget is for timing whole plans.


@dataclass
class LayerSearch:
    """Tries candidates on single layers, and stores the results in each `LayerGroup`."""

    log: SearchLog
    allowed_dtype: str | None
    tf32: bool
    time_limit_s: float  # This applies to each try.

    def run(self, groups: Sequence[LayerGroup]) -> None:
        """Gives every layer its first candidate. After that, costlier layers get theirs sooner."""
        for group in groups:
            self._try(group, ())
        groups = [group for group in groups if group.results]
        queue = [
            ((rank > 0, (rank + 1) / group.cost_us((), with_conversions=False)), group, steps)
            for group in groups
            for rank, steps in enumerate(candidates(group.matches[0].layer, self.allowed_dtype))
            if steps != ((contiguous,),) or not _is_contiguous(group.matches[0])
        ]
        for _, group, steps in sorted(queue, key=lambda entry: entry[0]):
            self._try(group, steps)
        for group in groups:
            best = min(group.results, key=partial(group.cost_us, with_conversions=False))
            self._try(group, without_fusion(best))

    def _try(self, group: LayerGroup, steps: Steps) -> None:
        measure = partial(self._check_and_time, group, steps)
        names = step_names(steps)
        record = self.log.run_try(group.name, names, measure, self.time_limit_s, _BUDGET_SHARE)
        if record and record.outcome == "slower":
            group.results[steps] = record

    def _check_and_time(self, group: LayerGroup, steps: Steps, record: Try) -> None:
        match = group.matches[0]
        candidate, device = apply_steps(match.layer, steps), match.layer.weight.device
        dtypes = match.layer.weight.dtype, getattr(torch, self.allowed_dtype or "float64")
        tolerance = max(tolerance_of(dtype, self.tf32) for dtype in dtypes)
        # Each set of weights in the group is checked, although only the first is timed.
        for original in dict.fromkeys(each.layer for each in group.matches):
            rewritten = candidate if original is match.layer else apply_steps(original, steps)
            error = layer_error(original, rewritten)
            record.relative_error = max(record.relative_error or 0, min(error, 1e9))
            if not error <= tolerance:
                raise WrongResult(f"relative error {error:.2g}, tolerance {tolerance:g}")

        operands = [_random_like(node, device) for node in match.operands]
        transformed = transform_operands(candidate, operands)
        strides = match.output.meta["val"].stride()
        record.time_us = 1e6 * layer_seconds(lambda: candidate(*transformed), device)
        record.converted_us = record.time_us
        if steps:
            record.converted_us = 1e6 * layer_seconds(
                lambda: restride(call_with_conversions(candidate, operands), strides), device
            )


def propose_plans(groups: Sequence[LayerGroup]) -> dict[str, dict[str, Steps]]:
    """Returns up to three distinct plans, since layers that are best alone may not be together."""

    def plan(
        prefer_channels_last: bool, pays_conversions: Callable[[Steps], bool]
    ) -> dict[str, Steps]:
        chosen = {}
        for group in groups:
            options = list(group.results)
            if prefer_channels_last:
                options = [
                    s for s in group.contenders() if channels_last in rewrites_in(s)
                ] or options
            costs = {
                steps: group.cost_us(steps, pays_conversions(steps)) * (MIN_GAIN if steps else 1)
                for steps in options
            }
            if steps := min(costs, key=costs.__getitem__, default=()):
                chosen[group.name] = steps
        return chosen

    def copies_input(steps: Steps) -> bool:
        return any(rewrite.copies_input for rewrite in rewrites_in(steps))

    plans: dict[str, dict[str, Steps]] = {}
    for name, proposed in [
        ("each layer at its best", plan(False, lambda steps: True)),
        ("channels last throughout", plan(True, copies_input)),
        ("the fastest forms throughout", plan(True, lambda steps: False)),
    ]:
        if proposed and proposed not in plans.values():
            plans[name] = proposed
    return plans


def _is_contiguous(match: LayerMatch) -> bool:
    values = [match.layer.weight, *(node.meta["val"] for node in match.operands)]
    return all(value.is_contiguous() for value in values)


def _random_like(node: Node, device: torch.device) -> torch.Tensor:
    example = node.meta["val"]
    values = torch.randn(example.shape, dtype=example.dtype, device=device)
    return values if 0 in example.stride() else restride(values, example.stride())
