"""Combines the layers' results into a few plans, since the best alone may not be best together."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod

import torch
from torch.fx import Node

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Steps, is_generated, rewrites_in
from profiler.tuning.rewrites.batch_norm import fold_batch_norm
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.nodes import is_channels_last, is_library_op, op_name
from profiler.tuning.search.layer_group import LayerGroup
from profiler.tuning.search.timing import MIN_GAIN, LayerTimer

Choices = dict[LayerGroup, Steps]

_LARGE = 1 << 24  # In a pass over this many bytes, its launch no longer counts.
_STATISTICS = 0.8  # Reading a tensor for a norm's statistics costs about this share of a pass.
_FUSED_COPY = 0.5  # A conversion inside another kernel costs about this share of a pass.


def propose_plans(groups: Sequence[LayerGroup], with_kernels: bool = True) -> dict[str, Choices]:
    """Returns up to three distinct plans for a graph that runs without a compiler, by name."""

    def plan(prefer_channels_last: bool, pays_conversions: Callable[[Steps], bool]) -> Choices:
        chosen = {}
        for group in groups:
            options = _options(group, with_kernels)
            if prefer_channels_last:
                last = [
                    steps for steps in group.contenders() if channels_last in rewrites_in(steps)
                ]
                options = [steps for steps in options if steps in last] or options
            # Any rewrite must earn its place, and one that needs Triton must do so again.
            costs = {
                steps: group.cost_us(steps, pays_conversions(steps))
                * MIN_GAIN ** (bool(steps) + is_generated(steps))
                for steps in options
            }
            chosen[group] = min(costs, key=costs.__getitem__, default=())
        return chosen

    def copies(steps: Steps) -> bool:
        return any(it.copies_input or it.copies_output for it in rewrites_in(steps))

    plans: dict[str, Choices] = {}
    for name, proposed in [
        ("each layer at its best", plan(False, lambda steps: True)),
        ("channels last throughout", plan(True, copies)),
        ("the fastest forms throughout", plan(True, lambda steps: False)),
    ]:
        if proposed not in plans.values():
            plans[name] = proposed
    return plans


class CompilerCosts:
    """Estimates each candidate's time once a compiler has fused all that it can.

    With no CUDA graph, each pass also costs `launch_us`, and a candidate its `surcharge_us`.
    """

    def __init__(
        self,
        groups: Sequence[LayerGroup],
        timer: LayerTimer,
        launch_us: float = 0,
        surcharge_us: Callable[[LayerGroup, Steps], float] = lambda group, steps: 0,
    ) -> None:
        self._groups, self._pass_us = groups, cache(partial(_pass_us, timer))
        self._launch_us, self._surcharge_us = launch_us, surcharge_us
        # A layer reads its input from memory, and its residual too if it fuses that.
        matches = [match for group in groups for match in group.matches]
        self._operands = {x for match in matches for x in (*match.operands, *match.parts)}

    def propose(self, plain: bool = False, with_kernels: bool = True) -> Choices:
        """A `plain` plan keeps each tensor's shape, so no reshape gets in a compiler's way."""
        chosen = {}
        for group in self._groups:
            options = [
                it for it in _options(group, with_kernels) if not (plain and _reshapes(group, it))
            ]
            best = min(options, key=partial(self._cost_us, group), default=())
            is_written = all(_must_be_written(it.output, self._operands) for it in group.matches)
            chosen[group] = _without_needless_folding(group, best) if is_written else best
        return chosen

    def saved_us(self, choices: Choices) -> float:
        """Estimates what these steps save beside the recipe, which has channels last alone."""
        recipe = {it: it.channels_last_steps() for it in choices if it.results}
        return sum(
            self._cost_us(it, steps if steps in it.results else ()) - self._cost_us(it, choices[it])
            for it, steps in recipe.items()
        )

    def _cost_us(self, group: LayerGroup, steps: Steps) -> float:
        layer = group.layer
        input_us, output_us = (
            self._pass_us(prod(shape) * layer.weight.itemsize, group.device) + self._launch_us
            for shape in (layer.input_shape, layer.output_shape)
        )
        after = group.rewritten(steps)
        passes = [_extra_passes(group, steps, after, it, self._operands) for it in group.matches]
        bare_us = group.results[steps].bare_us or 0
        layers_us = self._surcharge_us(group, steps) + sum(
            bare_us + inputs * input_us + outputs * output_us for inputs, outputs in passes
        )
        # Each call writes the rewritten weights, side by side with those of the other layers.
        written = after.weight.nbytes if steps else 0
        weights = len({match.weights[0] for match in group.matches})
        return layers_us + weights * written / _LARGE * self._pass_us(_LARGE, group.device)


def _without_needless_folding(group: LayerGroup, steps: Steps) -> Steps:
    """After a library's bare convolution, the pass that adds a bias can apply the norm instead.

    That needs such a pass. A compiler fuses a bias into each kernel that reads it, but not a norm.
    """
    if {*rewrites_in(steps)} not in ({fold_batch_norm, it} for it in (channels_last, contiguous)):
        return steps
    group.results.setdefault(steps[1:], group.results[steps])
    return steps[1:]


def _options(group: LayerGroup, with_kernels: bool) -> list[Steps]:
    return [steps for steps in group.results if with_kernels or not is_generated(steps)]


def _reshapes(group: LayerGroup, steps: Steps) -> bool:
    before, after = group.layer, group.rewritten(steps)
    shapes = [(*it.input_shape, *it.output_shape) for it in (before, after)]
    return shapes[0] != shapes[1] or after.weight.shape != before.weight.shape


def _extra_passes(
    group: LayerGroup, steps: Steps, after: Layer, match: LayerMatch, operands: set[Node]
) -> tuple[float, float]:
    """Estimates the passes over the input and the output that the compiler must add to a layer.

    A conversion or an epilogue costs a whole pass beside a library's op, and less where it can be
    fused into a neighbouring kernel. Tensors inside the model are taken to be channels last.
    """
    rewrites, source = rewrites_in(steps), match.operands[0]
    is_last = channels_last in rewrites or (not steps and is_channels_last(match.output))
    copies_input = any(it.copies_input for it in rewrites)
    copies_output = any(it.copies_output for it in rewrites)
    if after.edge_masks:
        copies_input = copies_output = True
    is_returned = any(user.op == "output" for user in match.output.users)
    copies_input |= is_last != (is_channels_last(source) or source.op != "placeholder")
    copies_output |= is_last != (is_channels_last(match.output) or not is_returned)
    # Two of the group's layers in a row share their form.
    outputs, inputs = {it.output for it in group.matches}, {it.operands[0] for it in group.matches}
    input_passes = output_passes = 0.0
    if after.input_activation or after.input_parts:  # A pass of its own makes the input.
        input_passes = 1
    elif copies_input and source not in outputs:
        input_passes = 1 if source.op == "placeholder" or is_library_op(source) else _FUSED_COPY
    is_written = _must_be_written(match.output, operands)
    if is_written and (_leaves_epilogue(group, steps) or after.shuffle > 1):
        output_passes = 1.5 if group.layer.has_residual else 1
    elif copies_output and match.output not in inputs:
        output_passes = 1 if is_written else _FUSED_COPY
    return input_passes, output_passes + _STATISTICS * after.feeds_norm


def _must_be_written(node: Node, operands: set[Node]) -> bool:
    """Returns whether no later kernel can compute this tensor as it goes."""
    # A compiler drops a copy, such as the one that stands for dropout in eval mode.
    copies = (user for user in node.users if op_name(user) == "clone")
    return (
        node in operands
        or any(user.op == "output" or is_library_op(user) for user in node.users)
        or any(_must_be_written(copy, operands) for copy in copies)
    )


def _leaves_epilogue(group: LayerGroup, steps: Steps) -> bool:
    layer, rewrites = group.layer, rewrites_in(steps)
    if any(it.fuses_epilogue for it in rewrites):
        return False
    has_bias = layer.bias is not None or bool(layer.norm)
    adds_bias = any(it.includes_bias for it in rewrites)
    return bool(layer.activation) or layer.has_residual or (has_bias and not adds_bias)


def _pass_us(timer: LayerTimer, size_bytes: int, device: torch.device) -> float:
    """Measures one pointwise kernel that reads and writes this many bytes."""
    source, target = torch.ones(2, size_bytes // 4 + 1, device=device)
    return timer(lambda: torch.neg(source, out=target), ["one pass"])
