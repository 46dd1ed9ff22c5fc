"""Checks and times the candidates of each distinct layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from profiler.measure.accuracy import tolerance_of
from profiler.measure.timing import time_single_call
from profiler.runs.tuning import Try
from profiler.tuning import estimates
from profiler.tuning.candidates import candidates, rewrites_in, step_names, without_fusion
from profiler.tuning.generated import compile_side_by_side, is_generated, tries_generated_kernels
from profiler.tuning.layer_check import LayerCheck
from profiler.tuning.layer_group import LayerGroup
from profiler.tuning.rewrites.layout import contiguous
from profiler.tuning.runtime.flattening import restride
from profiler.tuning.runtime.layer import Layer, call_with_conversions, convolve, transform_operands
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.rewrite import Steps, apply_steps
from profiler.tuning.search_log import OVERRUN, SearchLog, WrongResult
from profiler.tuning.timing import LONG_CALL_S, layer_seconds

_CALLS_PER_TRY = 3  # A slow candidate is called once for its check, and twice for its times.
_MIN_KEPT_REFERENCE_S = 0.1  # A quicker reference is made again, which saves its memory.
_COMPILING_SHARE = 0.25  # Generated kernels may take this share of the budget to compile.


@dataclass
class LayerSearch:
    """Tries candidates on single layers, and stores the results in each `LayerGroup`."""

    log: SearchLog
    groups: Sequence[LayerGroup]
    allowed_dtype: str | None
    tf32: bool
    call_s: float  # This is the time of the whole original call.
    time_limit_s: float  # This applies to each try.
    for_compiler: bool = False  # Each convolution is also timed without its epilogue.
    _checks: dict[Layer, LayerCheck] = field(default_factory=dict)
    _later: list[tuple[float, LayerGroup, Steps]] = field(default_factory=list)

    def try_likeliest(self, share: float) -> None:
        """Times each layer as written, and gives it its first candidate, the costliest first."""
        by_work = sorted(
            self.groups, key=lambda it: -len(it.matches) * estimates.products(it.layer)
        )
        self._compile_kernels(by_work)
        for group in by_work:
            if not self._try(group, (), share):
                continue
            options = candidates(group.layer, self.allowed_dtype)
            # On a GPU, that candidate stands for the layer as written with cuDNN's autotuner.
            if _is_contiguous(group.matches[0]) and group.device.type != "cuda":
                options = [steps for steps in options if steps != ((contiguous,),)]
            # The time spent on a slow layer is wasted unless at least one candidate follows it.
            self._try(group, options[0], share, hopeful=not self._anything_gained())
            cost_us = group.cost_us((), with_conversions=False)
            self._later += [(rank / cost_us, group, it) for rank, it in enumerate(options[1:], 2)]

    def try_the_rest(self, share: float) -> None:
        """Tries the other candidates. Costlier layers get theirs sooner."""
        for _, group, steps in sorted(self._later, key=lambda entry: entry[0]):
            self._try(group, steps, share)
        for group in self.groups:
            if group.results:
                best = min(group.results, key=partial(group.cost_us, with_conversions=False))
                self._try(group, without_fusion(best), share)

    def _compile_kernels(self, groups: Sequence[LayerGroup]) -> None:
        """Compiles every layer's likeliest generated kernel first, and then the others."""
        ranked = [
            (rank, group, steps)
            for group in groups
            if tries_generated_kernels(group.device)
            for rank, steps in enumerate(candidates(group.layer, self.allowed_dtype))
            if is_generated(steps)
        ]
        if ranked:
            self.log.announce(f"compiling {len(ranked)} generated kernels")
            ranked.sort(key=lambda entry: entry[0])
            layers = (group.rewritten(steps) for _, group, steps in ranked)
            compile_side_by_side(layers, _COMPILING_SHARE * self.log.budget_s)

    def _anything_gained(self) -> bool:
        return any(len(group.results) > 1 for group in self.groups)

    def _try(self, group: LayerGroup, steps: Steps, share: float, hopeful: bool = False) -> bool:
        if hopeful or not (steps or self._anything_gained()):
            share = max(share, 1 if steps else OVERRUN - 0.25)
        fits = self.log.has_time(0, share)
        if fits and not hopeful:
            fits = self.log.has_time(self._estimate_s(group, steps), share)
        elif fits:
            fits = self.log.has_time(self._estimate_s(group, steps) / _CALLS_PER_TRY)
        measure = partial(self._check_and_time if steps else self._time_as_written, group, steps)
        record = self.log.run_try(group.name, step_names(steps), measure, self.time_limit_s, fits)
        if record and record.outcome == "slower":
            group.results[steps] = record
        return steps in group.results

    def _estimate_s(self, group: LayerGroup, steps: Steps) -> float:
        if not steps:
            return self._share_of_call_s(group)
        call_s = 1e-6 * (group.results[()].time_us or 0)
        if group.layer.transposed and not group.is_replaced(steps):
            call_s += estimates.direct_kernel_risk_s(group.rewritten(steps))
        return (_CALLS_PER_TRY - 1 + len(group.distinct_layers)) * call_s

    def _share_of_call_s(self, group: LayerGroup) -> float:
        total = sum(len(it.matches) * estimates.products(it.layer) for it in self.groups)
        return self.call_s * estimates.products(group.layer) / max(total, 1)

    def _time_as_written(self, group: LayerGroup, steps: Steps, record: Try) -> None:
        if self._share_of_call_s(group) < LONG_CALL_S:
            return self._check_and_time(group, steps, record)
        # The whole call has warmed this layer already.
        operands = _random_operands(group.matches[0])
        seconds = time_single_call(lambda: group.layer(*operands), group.device).total_s
        record.time_us = record.converted_us = record.bare_us = 1e6 * seconds

    def _check_and_time(self, group: LayerGroup, steps: Steps, record: Try) -> None:
        candidate = apply_steps(group.layer, steps)
        dtypes = group.layer.weight.dtype, getattr(torch, self.allowed_dtype or "float64")
        tolerance = max(tolerance_of(dtype, self.tf32) for dtype in dtypes)
        # Each set of weights in the group is checked, although only the first is timed.
        for original in group.distinct_layers:
            check = self._checks.get(original) or LayerCheck(original)
            if check.reference_s > _MIN_KEPT_REFERENCE_S:
                self._checks[original] = check
            rewritten = candidate if original is group.layer else apply_steps(original, steps)
            error, call_s = check.run(rewritten)
            record.relative_error = max(record.relative_error or 0, min(error, 1e9))
            if not error <= tolerance:
                raise WrongResult(f"relative error {error:.2g}, tolerance {tolerance:g}")
            self.log.require_time(call_s, "timing it")
        self._time(group, steps, candidate, record)

    def _time(self, group: LayerGroup, steps: Steps, candidate: Layer, record: Try) -> None:
        match = group.matches[0]
        operands = _random_operands(match)
        transformed = transform_operands(candidate, operands)
        strides = match.output.meta["val"].stride()
        autotune = bool(steps) and group.can_autotune(steps)
        time_s = partial(layer_seconds, device=group.device, autotune=autotune)
        record.time_us = 1e6 * time_s(lambda: candidate(*transformed))
        record.converted_us = record.bare_us = record.time_us
        if record.time_us > 1e6 * LONG_CALL_S:
            return  # Beside such a layer, neither conversions nor an epilogue matter.
        if steps:
            record.converted_us = 1e6 * time_s(
                lambda: restride(call_with_conversions(candidate, operands), strides)
            )
        if self.for_compiler and not any(it.fuses_epilogue for it in rewrites_in(steps)):
            bias = None if candidate.compute is convolve else candidate.bias
            bare = replace(candidate, bias=bias, norm=(), activation=(), edge_masks=())
            record.bare_us = 1e6 * time_s(lambda: bare(transformed[0]))


def _is_contiguous(match: LayerMatch) -> bool:
    values = [match.layer.weight, *(node.meta["val"] for node in match.operands)]
    return all(value.is_contiguous() for value in values)


def _random_operands(match: LayerMatch) -> list[Tensor]:
    return [_random_like(node, match.layer.weight.device) for node in match.operands]


def _random_like(node: Node, device: torch.device) -> Tensor:
    example = node.meta["val"]
    values = torch.randn(example.shape, dtype=example.dtype, device=device)
    return values if 0 in example.stride() else restride(values, example.stride())
