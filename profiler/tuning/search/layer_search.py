"""Checks and times the candidates of each pass of each distinct layer."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from profiler.runs.tuning import Allowed, Try
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.layer import call_with_conversions, convolve, restride, transform_operands
from profiler.tuning.rewrite import (
    Pass,
    Steps,
    apply_steps,
    is_exact,
    is_generated,
    rewrites_in,
    step_names,
)
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.statistics import fuse_statistics
from profiler.tuning.runtime.autotuning import may_autotune, with_cudnn_benchmark
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.runtime.passes import LayerPass
from profiler.tuning.search.candidates import candidates, without_fusion
from profiler.tuning.search.generated import compile_side_by_side
from profiler.tuning.search.layer_group import LayerGroup
from profiler.tuning.search.log import OVERRUN, SearchLog
from profiler.tuning.search.timing import HOPELESS, LONG_CALL_S, LayerTimer
from profiler.tuning.work import direct_products, products, slowest_seconds
from profiler.workload.passes import Call

_COMPILING_SHARE = 0.5  # Generated kernels may take this share of the budget to compile.
_MIN_SHARE_OF_STEP = 0.005  # A pass that takes less of a training step is left as it is.
_LARGE_LAYER_US = 300  # Autotuning is slow for a layer that takes this long as written.
_MIN_ZEROS_S = 1  # A candidate that could spend longer on a transposed layer's zeros is left out.


@dataclass
class LayerSearch:
    """Tries candidates on single layers, and stores the results in each `LayerGroup`."""

    log: SearchLog
    timer: LayerTimer
    allowed: Allowed
    time_limit_s: float  # This applies to each try.
    for_compiler: bool  # Each layer in a graph is also timed without its epilogue.
    _checks: dict[LayerGroup, LayerCheck] = field(default_factory=dict)

    def run(
        self,
        groups: Sequence[LayerGroup],
        share: float,
        step_s: float = 0,
        brief: Container[LayerGroup] = (),
    ) -> None:
        """Times each layer as written and then its candidates, until this share of the budget.

        Costlier layers get theirs sooner. `step_s` is the time of a training step, or 0. A layer in
        `brief` gets only its likeliest candidate.
        """
        ranked: list[tuple[bool, float, LayerGroup, Steps]] = []
        for group in sorted(groups, key=lambda it: -it.count * products(it.layer)):
            if self._try(group, (), share if ranked else OVERRUN):
                cost_us = group.cost_us((), with_conversions=False)
                options = (
                    self._options(group) if cost_us >= _MIN_SHARE_OF_STEP * 1e6 * step_s else []
                )
                # Every layer's first candidate comes before any second one.
                ranked += [
                    (rank > 1, rank / cost_us, group, it)
                    for rank, it in enumerate(options[:1] if group in brief else options, 1)
                ]
        ranked.sort(key=lambda entry: entry[:2])
        self._compile([(group, steps) for *_, group, steps in ranked])
        for index, (*_, group, steps) in enumerate(ranked):
            # The time spent so far is wasted unless at least one candidate follows it.
            self._try(group, steps, share if index else OVERRUN)
        for group in groups:
            if group.results:
                best = min(group.results, key=partial(group.cost_us, with_conversions=False))
                self._try(group, without_fusion(best), share)
        self._checks.clear()

    def add_statistics(self, groups: Sequence[LayerGroup]) -> None:
        """Tries each layer's best kernel again, with the sums for the norm that follows it."""
        wanted = []
        for group in (it for it in groups if it.layer.feeds_norm):
            # Until now it has shared its results with the same layer as written, which has no norm.
            group.results = {**group.results}
            ranked = sorted(group.results, key=partial(group.cost_us, with_conversions=True))
            fused = ((*steps, (fuse_statistics,)) for steps in ranked if is_generated(steps))
            if steps := next((it for it in fused if is_exact(group.layer, it)), None):
                wanted.append((group, steps))
        self._compile(wanted)
        for group, steps in wanted:
            self._try(group, steps, OVERRUN)
        self._checks.clear()

    def _compile(self, wanted: Sequence[tuple[LayerGroup, Steps]]) -> None:
        if generated := [(group, steps) for group, steps in wanted if is_generated(steps)]:
            self.log.announce(f"compiling {len(generated)} generated kernels")
            layers = (group.rewritten(steps) for group, steps in generated)
            with self.log.compiling():
                compile_side_by_side(layers, _COMPILING_SHARE * self.log.budget_s)

    def _options(self, group: LayerGroup) -> list[Steps]:
        x = torch.empty_strided(*group.site.x, device="meta")
        has = {contiguous: x.is_contiguous(), channels_last: x.movedim(1, -1).is_contiguous()}
        found = candidates(group.layer, self.allowed, group.pass_)
        found = [steps for steps in found if not self._multiplies_many_zeros(group, steps)]
        if group.matches and group.device.type == "cuda":  # There, cuDNN's autotuner has a say.
            return found
        if group.matches:
            has[channels_last] = False  # A compiler's plan needs this layout's time.
        found = [steps for steps in found if len(steps) > 1 or not has.get(steps[0][0])]

        def converts(steps: Steps) -> bool:
            return not (group.matches or all(has.get(rewrite, True) for rewrite, *_ in steps))

        kernels = iter(sorted(filter(is_generated, found), key=converts))
        return [next(kernels) if is_generated(steps) else steps for steps in found]

    def _multiplies_many_zeros(self, group: LayerGroup, steps: Steps) -> bool:
        """A library may fall back on a direct kernel, which cannot be interrupted."""
        if not group.layer.transposed or group.is_replaced(steps) or group.pass_ != Pass.OUTPUT:
            return False
        layer = group.rewritten(steps)
        # A direct kernel is several times as quick as the slowest.
        seconds = slowest_seconds(layer, direct_products(layer) - products(layer)) / 4
        return seconds > max(_MIN_ZEROS_S, self.log.budget_s / 4)

    def _try(self, group: LayerGroup, steps: Steps, share: float) -> bool:
        # A candidate is called once for its check, and about twice for its times.
        as_written_s = 1e-6 * (group.results[()].time_us or 0) if steps else 0
        fits = self.log.has_time(as_written_s * (1 if share == OVERRUN else 3), share)
        measure = partial(self._time_in_graph if group.matches else self._time_alone, group, steps)
        names = step_names(steps)
        record = self.log.run_try(group.name, names, measure, self.time_limit_s, fits)
        if record and record.outcome == "slower":
            group.results[steps] = record
        return steps in group.results

    def _check_of(self, group: LayerGroup) -> LayerCheck:
        if group not in self._checks:
            self._checks[group] = LayerCheck(group.layer, group.pass_)
        return self._checks[group]

    @torch.no_grad()
    def _time_alone(self, group: LayerGroup, steps: Steps, record: Try) -> None:
        check, layer_pass = self._check_of(group), LayerPass(group.site, group.pass_, steps)
        weights = check.layer.tensors if group.pass_ == Pass.OUTPUT else []
        call = partial(layer_pass, *layer_pass.laid_out([*check.operands(), *weights]))
        record.relative_error = min(check_steps(check, group.pass_, steps, call()), 1e9)
        record.time_us = record.converted_us = self.timer(call, record.rewrites)

    @torch.no_grad()
    def _time_in_graph(self, group: LayerGroup, steps: Steps, record: Try) -> None:
        check, nodes = self._check_of(group), group.matches[0].operands
        operands = [*map(_laid_out_like, check.operands(), (it.meta["val"] for it in nodes))]

        def converted() -> Tensor:
            """This includes the rewrites' work on the weights."""
            y = call_with_conversions(apply_steps(check.layer, steps), operands)
            return restride(y, group.site.y.strides)

        autotune = bool(steps) and group.can_autotune(steps) and may_autotune(group.device)
        # Letting cuDNN time its kernels on a slow layer could take minutes.
        autotune &= not group.is_replaced(steps) and group.can_autotune(())
        result = converted()
        record.relative_error = min(check_steps(check, Pass.OUTPUT, steps, result), 1e9)
        candidate = apply_steps(check.layer, steps)
        transformed = transform_operands(candidate, operands)
        whole = bare = partial(candidate, *transformed)
        if self.for_compiler and not any(it.fuses_epilogue for it in rewrites_in(steps)):
            bias = None if candidate.compute is convolve else candidate.bias
            alone = replace(candidate, bias=bias, norm=(), activation=(), edge_masks=())
            bare = partial(alone, transformed[0])
        autotune = autotune and self._is_worth_autotuning(group, steps, bare)
        if autotune and check.layer.weight.dtype == torch.float32:  # It may move onto TF32.
            result = with_cudnn_benchmark(converted, group.device)()
            error = check_steps(check, Pass.OUTPUT, steps, result)
            record.relative_error = max(record.relative_error, error)
        del result
        time_us = partial(self.timer, name=record.rewrites, autotune=autotune)
        record.time_us = time_us(whole)
        record.converted_us = record.bare_us = record.time_us
        if record.time_us > 1e6 * LONG_CALL_S:
            return  # Beside such a layer, neither conversions nor an epilogue matter.
        if steps and record.time_us < (group.results[()].time_us or 0):
            record.converted_us = time_us(converted)
        if bare is not whole:
            record.bare_us = time_us(bare)

    def _is_worth_autotuning(self, group: LayerGroup, steps: Steps, call: Call) -> bool:
        """Autotuning a large layer can take a second, so a hopeless candidate goes without."""
        times_us = [it.time_us or 0 for it in group.results.values()]
        is_usual = {*rewrites_in(steps)} <= {fold_batch_norm, channels_last}
        if is_usual or times_us[0] < _LARGE_LAYER_US:
            return True
        return self.timer(call, step_names(steps)) < HOPELESS * min(times_us)


def _laid_out_like(x: Tensor, example: Tensor) -> Tensor:
    return x if 0 in example.stride() else restride(x, example.stride())
