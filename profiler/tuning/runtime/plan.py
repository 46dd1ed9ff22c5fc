"""A plan: the rewrites of each layer, and those of the whole call."""

from collections.abc import Mapping, Sequence
from math import log, prod
from typing import NamedTuple

from torch import Tensor

from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.rewrite import CallRewrite, Pass, Step


class Plan(NamedTuple):
    """What won for one example. It holds no weights, and its layers have no batch size."""

    layers: Mapping[str, Sequence[Step]] = {}  # These are by `plan_key`.
    call_rewrites: Sequence[CallRewrite] = ()  # The last is the outermost.
    input_shapes: Sequence[Sequence[int]] = ()  # A call takes the plan whose shapes are nearest.
    tolerance: float = 0  # The result may be this far from the original's.
    # These replace `layers` where Triton or the card cannot run the generated kernels.
    layers_without_kernels: Mapping[str, Sequence[Step]] = {}

    @property
    def has_generated_kernels(self) -> bool:
        """Whether any layer needs Triton."""
        return any(step[0].generated for steps in self.layers.values() for step in steps)

    @property
    def changes_nothing(self) -> bool:
        """Whether the original was the fastest for this example."""
        return not (self.call_rewrites or any(self.layers.values()))

    def steps_for(self, layer: Layer, training_pass: Pass | None = None) -> Sequence[Step]:
        """Returns the steps of this layer, or else of the nearest one with the same convolution."""
        own = plan_key(layer, training_pass)
        if own in self.layers:
            return self.layers[own]

        def distance(key: str) -> tuple[bool, float]:
            form, _, where = key.partition(" on ")
            size = prod(map(int, where.split()[0].split("x")))
            return not own.startswith(f"{form} on "), _distance(size, prod(layer.input_shape[2:]))

        similar = [key for key in self.layers if convolution_in(key) == convolution_in(own)]
        return self.layers[min(similar, key=distance)] if similar else ()

    def was_tuned_for(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether the example had these shapes."""
        return [tuple(x.shape) for x in tensors] == [*map(tuple, self.input_shapes)]


def plan_key(layer: Layer, training_pass: Pass | None) -> str:
    """Returns what a plan knows a layer by. In training, each pass has a key of its own."""
    return f"{training_pass} of {layer.key}" if training_pass else layer.key


def convolution_in(key: str) -> str:
    """Returns the part of a `Layer.key` that describes the convolution alone."""
    return key.partition(" on ")[0].partition(" +")[0]


def nearest_plan(plans: Sequence[Plan], tensors: Sequence[Tensor]) -> Plan:
    """Returns the plan that was tuned for these shapes, or else for the nearest size."""
    if len(plans) == 1:  # A training step asks on every call.
        return plans[0]
    size = sum(x.numel() for x in tensors)

    def distance(plan: Plan) -> tuple[bool, float]:
        return not plan.was_tuned_for(tensors), _distance(sum(map(prod, plan.input_shapes)), size)

    return min(plans, key=distance)


def _distance(a: int, b: int) -> float:
    return abs(log(max(a, 1) / max(b, 1)))
