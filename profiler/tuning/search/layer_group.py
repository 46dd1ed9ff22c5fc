"""The calls of one pass of one distinct layer, and how its candidates did."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from profiler.runs.tuning import Try, TunedLayer
from profiler.tuning.layer import Layer
from profiler.tuning.plan import SitePlan
from profiler.tuning.rewrite import (
    Pass,
    Steps,
    apply_steps,
    exact_steps,
    is_generated,
    rewrites_in,
    step_names,
)
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.search.timing import LONG_CALL_S, MIN_GAIN
from profiler.tuning.sites import ConvolutionCall, Operand, Site
from profiler.tuning.work import direct_products, slowest_seconds

_TF32_ERROR = 5e-5  # The rounding of float32 is well below this, and that of TF32 well above.
_MAX_SLOWDOWN = 4  # No saving on conversions makes up for being this much slower than the best.
_MAX_AUTOTUNE_KERNEL_S = 6
_MIN_PASS_GAIN = 1.1  # A rewritten pass costs the host more, and hides its ops from a compiler.


def host_cost_us(device: torch.device) -> float:
    """Returns about how much longer a rewritten layer keeps a GPU's host busy, outside a graph."""
    return 50 if device.type == "cuda" else 0


@dataclass(eq=False)
class LayerGroup:
    """Layers with the same shapes and ops. They are timed once, and get the same rewrites.

    A group with `matches` is in a graph, where its layers have their epilogues and can leave out
    conversions. Any other is a convolution by itself.
    """

    site: Site
    pass_: Pass
    count: int
    name: str  # Reports show this.
    matches: Sequence[LayerMatch] = ()
    results: dict[Steps, Try] = field(default_factory=dict)  # The tries that ran and are right.
    is_from_block: bool = False  # The model as written has no such layer.

    @property
    def layer(self) -> Layer:
        """The layer that is timed."""
        return self.site.layer

    @property
    def device(self) -> torch.device:
        """The device that the layers are on."""
        return self.layer.weight.device

    def rewritten(self, steps: Steps) -> Layer:
        """Returns the layer after these steps."""
        return apply_steps(self.layer, steps)

    def is_replaced(self, steps: Steps) -> bool:
        """Returns whether these steps leave no convolution for a library to compute."""
        return any(rewrite.replaces_convolution for rewrite in rewrites_in(steps))

    def can_autotune(self, steps: Steps) -> bool:
        """Returns whether cudnn.benchmark, which runs the slowest kernels too, would end soon."""
        if self.is_replaced(steps):
            return True
        slowest_s = slowest_seconds(self.layer, direct_products(self.rewritten(steps)))
        is_slow = steps in self.results and (self.results[steps].time_us or 0) > 1e6 * LONG_CALL_S
        return slowest_s <= _MAX_AUTOTUNE_KERNEL_S and not is_slow

    def cost_us(self, steps: Steps, with_conversions: bool) -> float:
        """Estimates all the calls' time. A call that is fed by another of them converts nothing."""
        alone_us, converted_us = self.results[steps].time_us, self.results[steps].converted_us
        assert alone_us and converted_us
        outputs = {match.output for match in self.matches}
        conversions = sum(match.operands[0] not in outputs for match in self.matches)
        return self.count * alone_us + with_conversions * conversions * max(
            converted_us - alone_us, 0
        )

    def contenders(self) -> list[Steps]:
        """Returns the candidates that could still win once conversions are counted."""
        times = {steps: self.cost_us(steps, with_conversions=False) for steps in self.results}
        return [steps for steps in times if times[steps] <= _MAX_SLOWDOWN * min(times.values())]

    def best_alone(
        self, host_us: float = 0, with_kernels: bool = True, min_gain: float | None = None
    ) -> Steps:
        """Returns the fastest steps for a call that makes its own conversions."""
        gain = min_gain or (MIN_GAIN if self.matches else _MIN_PASS_GAIN)

        def cost_us(steps: Steps) -> float:
            time_us = self.results[steps].converted_us or 0
            return time_us * gain + host_us if steps else time_us

        options = [steps for steps in self.results if with_kernels or not is_generated(steps)]
        return min(options, key=cost_us, default=())

    def channels_last_steps(self) -> Steps:
        """Returns the steps that run these layers channels last, which 1-d layers cannot do."""
        return exact_steps(self.layer, [(channels_last,)]) if len(self.layer.stride) > 1 else ()

    def site_plan(self, steps: Steps, uncompiled: Steps, without_kernels: Steps) -> SitePlan:
        """Returns the plan's record for these layers."""
        has_kernel = is_generated(steps) or is_generated(uncompiled)
        site = SitePlan.of(
            self.layer, self.pass_, steps, uncompiled, without_kernels if has_kernel else ()
        )
        return msgspec.structs.replace(site, is_from_block=self.is_from_block)

    def mark_winner(self, steps: Steps) -> TunedLayer:
        """Records which try was kept, and returns the report's row."""
        before, after = (self.results.get(it, Try(layer=None, rewrites=[])) for it in ((), steps))
        after.outcome = "won"
        fastest = min(self.results.values(), key=lambda each: each.time_us or 0, default=after)
        if fastest is not after:
            fastest.reason = "fastest alone, but not in the whole call"
        could_move_to_tf32 = (
            self.device.type == "cuda"
            and self.layer.weight.dtype == torch.float32
            and lower_precision not in rewrites_in(steps)
            and 0 < (before.relative_error or 0) < _TF32_ERROR
        )
        return TunedLayer(
            layer=self.name,
            count=self.count,
            rewrites=step_names(steps),
            original_us=before.time_us,
            tuned_us=after.time_us,
            relative_error=after.relative_error,
            moved_to_tf32=could_move_to_tf32 and (after.relative_error or 0) > _TF32_ERROR,
        )


def groups_of_matches(matches: Iterable[LayerMatch]) -> list[LayerGroup]:
    """Groups the matches whose layers have the same description."""
    found = defaultdict(list)
    for match in matches:
        found[str(match.layer)].append(match)
    groups = []
    for name, (first, *others) in found.items():
        x, y = (Operand.of_example(node.meta["val"]) for node in (first.operands[0], first.output))
        site = Site(first.layer, x, y)
        groups.append(LayerGroup(site, Pass.OUTPUT, 1 + len(others), name, [first, *others]))
    return groups


def groups_of_calls(
    counts: Mapping[tuple[ConvolutionCall, Pass], int], label: str
) -> list[LayerGroup]:
    """Groups the passes of single calls. `label` is each group's name, with {name} and {layer}."""
    sites, groups = {call: call.site() for call, _ in counts}, dict[str, LayerGroup]()
    for (call, pass_), count in counts.items():
        if site := sites[call]:
            name = label.format(name=pass_, layer=site.layer)
            groups.setdefault(name, LayerGroup(site, pass_, 0, name)).count += count
    return [*groups.values()]
