"""The calls of one distinct layer in a graph, and how its candidates did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from profiler.runs.tuning import Try, TunedLayer
from profiler.tuning import estimates
from profiler.tuning.candidates import rewrites_in, step_names
from profiler.tuning.layer_check import LayerCheck
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.precision import lower_precision
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.rewrite import Steps, apply_steps
from profiler.tuning.timing import LONG_CALL_S

TF32_ERROR = 5e-5  # The rounding of float32 is well below this, and that of TF32 well above.
_MAX_SLOWDOWN = 4  # No saving on conversions makes up for being this much slower than the best.


@dataclass
class LayerGroup:
    """Layers with the same shapes and ops. They are timed once, and get the same rewrites."""

    matches: list[LayerMatch]
    results: dict[Steps, Try] = field(default_factory=dict)  # The tries that ran and are right.

    @property
    def name(self) -> str:
        """The description that reports show."""
        return str(self.layer)

    @property
    def layer(self) -> Layer:
        """The first of the layers, which is the one that is timed."""
        return self.matches[0].layer

    @property
    def device(self) -> torch.device:
        """The device that the layers are on."""
        return self.layer.weight.device

    @property
    def distinct_layers(self) -> list[Layer]:
        """One layer for each set of weights."""
        return list(dict.fromkeys(match.layer for match in self.matches))

    def rewritten(self, steps: Steps) -> Layer:
        """Returns the first layer after these steps."""
        return apply_steps(self.layer, steps)

    def is_replaced(self, steps: Steps) -> bool:
        """Returns whether these steps leave no convolution for a library to compute."""
        return any(rewrite.replaces_convolution for rewrite in rewrites_in(steps))

    def can_autotune(self, steps: Steps) -> bool:
        """Returns whether cudnn.benchmark would end soon, after these steps."""
        result = self.results.get(steps)
        slow = result is not None and (result.time_us or 0) > 1e6 * LONG_CALL_S
        return self.is_replaced(steps) or (
            estimates.can_autotune(self.rewritten(steps)) and not slow
        )

    def cost_us(self, steps: Steps, with_conversions: bool) -> float:
        """Estimates all the calls' time. A call that is fed by another of them converts nothing."""
        alone_us, converted_us = self.results[steps].time_us, self.results[steps].converted_us
        assert alone_us and converted_us
        total_us = len(self.matches) * alone_us
        if with_conversions:
            outputs = {match.output for match in self.matches}
            conversions = sum(match.operands[0] not in outputs for match in self.matches)
            total_us += conversions * max(converted_us - alone_us, 0)
        return total_us

    def contenders(self) -> list[Steps]:
        """Returns the candidates that could still win once conversions are counted."""
        times = {steps: self.cost_us(steps, with_conversions=False) for steps in self.results}
        return [steps for steps in times if times[steps] <= _MAX_SLOWDOWN * min(times.values())]

    def mark_winner(self, steps: Steps) -> None:
        """Records which try was kept, and why the fastest was not if that is another."""
        if steps in self.results:
            self.results[steps].outcome = "won"
        fastest = min(self.results.values(), key=lambda each: each.time_us or 0, default=None)
        if fastest and fastest.outcome != "won":
            fastest.reason = "fastest alone, but not in the whole call"

    def summary(self, steps: Steps, benchmarked: bool) -> TunedLayer:
        """Returns the report's row. `benchmarked` says that the plan uses cudnn.benchmark."""
        before, after = (self.results.get(s, Try(layer=None, rewrites=[])) for s in ((), steps))
        layer, error = self.layer, after.relative_error
        could_move_to_tf32 = (
            layer.weight.is_cuda
            and layer.weight.dtype == torch.float32
            and lower_precision not in rewrites_in(steps)
            and before.relative_error is not None
            and 0 < before.relative_error < TF32_ERROR
        )
        if could_move_to_tf32 and benchmarked:  # It may run another kernel than was checked.
            error, _ = LayerCheck(layer).run(_under_cudnn_benchmark(self.rewritten(steps)))
        return TunedLayer(
            layer=self.name,
            count=len(self.matches),
            rewrites=step_names(steps),
            original_us=before.time_us,
            tuned_us=after.time_us,
            relative_error=error,
            moved_to_tf32=could_move_to_tf32 and (error or 0) > TF32_ERROR,
        )


def group_layers(matches: Sequence[LayerMatch]) -> list[LayerGroup]:
    """Groups the matches whose layers have the same description."""
    groups = defaultdict(list)
    for match in matches:
        groups[str(match.layer)].append(match)
    return [LayerGroup(group) for group in groups.values()]


def _under_cudnn_benchmark(layer: Layer) -> Layer:
    def compute(_: Layer, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        return cudnn_benchmark(lambda x: [layer(x, residual)], [x])(x)[0]

    return replace(layer, compute=compute)
