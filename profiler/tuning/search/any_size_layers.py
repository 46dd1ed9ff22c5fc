"""Times each layer's candidates for sizes that vary, at a known size and at new ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median

import torch
from torch import Tensor

from profiler.runs.tuning import Try
from profiler.tuning.checks.layer_check import LayerCheck
from profiler.tuning.layer import Layer, call_with_conversions, restride, transform_operands
from profiler.tuning.rewrite import (
    Pass,
    Steps,
    apply_steps,
    channels_per_vector,
    exact_steps,
    is_generated,
    step_names,
)
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.general import general_steps
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.runtime.choosing import check_steps
from profiler.tuning.search.clock import Clock
from profiler.tuning.search.generated import compile_side_by_side, tries_generated_kernels
from profiler.tuning.search.layer_group import LayerGroup, host_cost_us
from profiler.tuning.search.log import TRY_LIMIT_S, SearchLog
from profiler.tuning.search.proposals import Choices, CompilerCosts
from profiler.tuning.search.timing import MIN_GAIN, LayerTimer
from profiler.tuning.sizes import with_shape
from profiler.workload.passes import Call

NEW_SIZE = "at a new size"  # The name of such a timing ends with this.

_NEW_SIZES, _LAYER_SHARE = 3, 0.8
_LAUNCH_US = 15  # A GPU's host takes about this long for a kernel, and again for its descriptor.


def first_call_cost_us(
    clock: Clock, call: Call, device: torch.device, name: Sequence[str]
) -> float:
    """Returns how much longer a first call takes than the next."""
    with clock.turn():
        first_s = clock.seconds(call, 1, device, [*name, NEW_SIZE])
        return 1e6 * (first_s - clock.seconds(call, 1, device, name))


class AnySizeLayers:
    """Stores its results in each `LayerGroup`. Among few sizes, a new one's cost is not counted."""

    def __init__(self, log: SearchLog, device: torch.device, counts_new_sizes: bool) -> None:
        self._log, self._device, self._counts_new_sizes = log, device, counts_new_sizes
        self._timer, self._growths = LayerTimer(log.clock, device), count(1)
        self._launch_us = _LAUNCH_US if device.type == "cuda" else 0

    def search(self, groups: Sequence[LayerGroup]) -> None:
        """Checks and times the candidates. Each layer gets a kernel before any gets a second."""
        log, options = self._log, {it: self._candidates(it.layer) for it in groups}
        with log.compiling():
            kernels = ((it, steps) for it in groups for steps in options[it] if is_generated(steps))
            compile_side_by_side((it.rewritten(steps) for it, steps in kernels), log.budget_s / 2)
        for ranks in (slice(3), slice(3, None)):
            for group in groups:
                wanted = dict.fromkeys(options[group][ranks])
                if wanted and log.has_time(0, _LAYER_SHARE):
                    self._try_layer(group, [*wanted])
                else:
                    log.untried += len(wanted)

    def best_alone(self, group: LayerGroup) -> Steps:
        """Returns the best steps for a call that no compiler sees, which converts each tensor."""

        def cost_us(steps: Steps) -> float:
            host_us = host_cost_us(self._device) if steps else 0
            calls_us = group.count * ((group.results[steps].converted_us or 0) + host_us)
            return (calls_us + self._surcharge_us(group, steps)) * MIN_GAIN ** len(steps)

        return min(group.results, key=cost_us, default=())

    def best_together(self, groups: Sequence[LayerGroup]) -> Choices:
        """Returns the best steps under a compiler, which converts nothing between layers."""

        def best(group: LayerGroup) -> Steps:
            def cost_us(steps: Steps) -> float:
                calls_us = group.count * (group.results[steps].time_us or 0)
                return (calls_us + self._surcharge_us(group, steps)) * MIN_GAIN ** len(steps)

            # A layer that keeps its layout makes its neighbours convert theirs.
            usual = group.channels_last_steps()
            return min((it for it in group.results if it or not usual), key=cost_us, default=usual)

        in_graphs = [it for it in groups if it.matches and it.results]
        costs = CompilerCosts(in_graphs, self._timer, self._launch_us, self._surcharge_us)
        return {it: best(it) for it in groups} | costs.propose()

    def _surcharge_us(self, group: LayerGroup, steps: Steps) -> float:
        """Layers of one kind share their first call at each size, so that counts once."""
        result = group.results[steps]
        planning_us = result.new_size_us - (result.time_us or 0) if result.new_size_us else 0
        has_descriptor = any("tiles" in step for step in steps)
        return planning_us + group.count * self._launch_us * has_descriptor

    def _candidates(self, layer: Layer) -> list[Steps]:
        first = exact_steps(layer, [(fold_batch_norm,)])
        found = [(), exact_steps(layer, [*first, (channels_last,)])]
        if not tries_generated_kernels(self._device):
            return found
        if layer.input_shape[1] % channels_per_vector(layer):  # The kernel would load one by one.
            first = exact_steps(layer, [*first, (pad_channels, channels_per_vector(layer))])
        return found + [first + steps for steps in general_steps(apply_steps(layer, first))]

    def _try_layer(self, group: LayerGroup, candidates: Sequence[Steps]) -> None:
        check = LayerCheck(group.layer, Pass.OUTPUT)
        for steps in candidates:
            measure = partial(self._time_layer, group, check, steps)
            result = self._log.run_try(group.name, step_names(steps), measure, TRY_LIMIT_S, True)
            if result and result.outcome == "slower":
                group.results[steps] = result

    @torch.no_grad()
    def _time_layer(self, group: LayerGroup, check: LayerCheck, steps: Steps, result: Try) -> None:
        result.relative_error = min(check_steps(check, Pass.OUTPUT, steps), 1e9)
        layer, (x, *residual) = apply_steps(check.layer, steps), check.operands()
        x = x if 0 in group.site.x.strides else restride(x, group.site.x.strides)

        def call_of(layer: Layer, *operands: Tensor) -> Call:
            return partial(layer, *transform_operands(layer, operands))

        def converted() -> Tensor:
            return restride(call_with_conversions(layer, [x, *residual]), group.site.y.strides)

        time_us = partial(self._timer, name=result.rewrites)
        result.time_us = result.bare_us = time_us(call_of(layer, x, *residual))
        result.converted_us = time_us(converted) if steps else result.time_us
        if group.matches and not is_generated(steps):  # A compiler would fuse the epilogue.
            result.bare_us = time_us(call_of(replace(layer, bias=None, norm=(), activation=()), x))
        if self._counts_new_sizes:
            growths = (next(self._growths) % 61 + 1 for _ in range(_NEW_SIZES))
            calls = (call_of(layer, *_widened(check.layer, it, x, *residual)) for it in growths)
            with (clock := self._log.clock).turn():
                costs_us = [
                    first_call_cost_us(clock, it, self._device, result.rewrites) for it in calls
                ]
            result.new_size_us = result.time_us + max(median(costs_us), 0)


def _widened(layer: Layer, growth: int, x: Tensor, *residual: Tensor) -> list[Tensor]:
    """Returns a layer's operands with their last axis longer, by whole strides."""
    growths = growth * layer.stride[-1], growth
    pairs = zip((x, *residual), growths[::-1] if layer.transposed else growths, strict=False)
    return [with_shape(it, [*it.shape[:-1], it.size(-1) + more]) for it, more in pairs]
