"""Combines the layers' results into a few plans, since the best alone may not be best together."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod

import torch
from torch.fx import Node

from profiler.tuning.candidates import rewrites_in
from profiler.tuning.generated import is_generated
from profiler.tuning.layer_group import LayerGroup
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.capture import op_name
from profiler.tuning.runtime.matching import LayerMatch
from profiler.tuning.runtime.rewrite import Steps
from profiler.tuning.timing import MIN_GAIN, layer_seconds

LayerSteps = dict[str, Steps]  # These are by `Layer.key`.

_MANY_LAYERS, _CLEAR_GAIN = 4, 1.2
_FUSED_COPY = 0.5  # A conversion inside another kernel costs about this share of a pass.


def propose_plans(groups: Sequence[LayerGroup]) -> dict[str, LayerSteps]:
    """Returns up to three distinct plans to run without a compiler, by name."""

    def plan(prefer_channels_last: bool, pays_conversions: Callable[[Steps], bool]) -> LayerSteps:
        chosen = {}
        for group in groups:
            options = list(group.results)
            if prefer_channels_last:
                contenders = group.contenders()
                options = [s for s in contenders if channels_last in rewrites_in(s)] or options
            # Any rewrite must earn its place, and one that needs Triton must do so again.
            costs = {
                steps: group.cost_us(steps, pays_conversions(steps))
                * MIN_GAIN ** (bool(steps) + is_generated(steps))
                for steps in options
            }
            chosen[group.layer.key] = min(costs, key=costs.__getitem__, default=())
        return chosen

    def copies(steps: Steps) -> bool:
        return any(it.copies_input or it.copies_output for it in rewrites_in(steps))

    plans: dict[str, LayerSteps] = {}
    for name, proposed in [
        ("each layer at its best", plan(False, lambda steps: True)),
        ("channels last throughout", plan(True, copies)),
        ("the fastest forms throughout", plan(True, lambda steps: False)),
    ]:
        if any(proposed.values()) and proposed not in plans.values():
            plans[name] = proposed
    return plans


def propose_without_kernels(groups: Sequence[LayerGroup], compiled: bool) -> LayerSteps:
    """Returns the plan for a machine that cannot run generated kernels."""
    groups = [
        LayerGroup(it.matches, {s: r for s, r in it.results.items() if not is_generated(s)})
        for it in groups
    ]
    if compiled:
        return propose_for_compiler(groups)
    return next(iter(propose_plans(groups).values()), {})


def close_rival_without_kernels(groups: Sequence[LayerGroup]) -> LayerSteps:
    """Returns the plan without kernels, if they gain so little that the whole call must decide."""
    tried = [group for group in groups if group.results]
    plans = next(iter(propose_plans(tried).values()), {}), propose_without_kernels(tried, False)
    with_us, without_us = (
        sum(it.cost_us(plan.get(it.layer.key, ()), with_conversions=True) for it in tried)
        for plan in plans
    )
    is_close = any(map(is_generated, plans[0].values())) and without_us < _CLEAR_GAIN * with_us
    return plans[1] if is_close else {}


def clearly_beats_original(groups: Sequence[LayerGroup]) -> bool:
    """Returns whether so many layers gain that autotuning them as written would waste time."""
    tried = [group for group in groups if group.results]
    before_us = sum(group.cost_us((), with_conversions=False) for group in tried)
    after_us = sum(min(it.cost_us(steps, False) for steps in it.results) for it in tried)
    return len(tried) >= _MANY_LAYERS and before_us > _CLEAR_GAIN * after_us


def propose_for_compiler(groups: Sequence[LayerGroup], plain: bool = False) -> LayerSteps:
    """Returns the plan that should be fastest once a compiler has fused all that it can.

    A `plain` plan keeps each tensor's shape, so that no reshape can get in the compiler's way.
    """
    pass_us = cache(_pass_us)

    def options(group: LayerGroup) -> list[Steps]:
        return [steps for steps in group.results if not (plain and _reshapes(group, steps))]

    def cost_us(group: LayerGroup, steps: Steps) -> float:
        input_us, output_us = (
            pass_us(prod(shape) * group.layer.weight.element_size(), group.device)
            for shape in (group.layer.input_shape, group.layer.output_shape)
        )
        passes = [_extra_passes(group, steps, match) for match in group.matches]
        bare_us = group.results[steps].bare_us or 0
        return sum(bare_us + inputs * input_us + outputs * output_us for inputs, outputs in passes)

    return {
        group.layer.key: min(options(group), key=partial(cost_us, group), default=())
        for group in groups
    }


def _reshapes(group: LayerGroup, steps: Steps) -> bool:
    before, after = group.layer, group.rewritten(steps)
    shapes = [(*it.input_shape, *it.output_shape) for it in (before, after)]
    return shapes[0] != shapes[1] or after.weight.shape != before.weight.shape


def _extra_passes(group: LayerGroup, steps: Steps, match: LayerMatch) -> tuple[float, float]:
    """Estimates the passes over the input and the output that the compiler must add to a layer.

    A conversion or an epilogue costs a whole pass beside a library's op, and less where it can be
    fused into a neighbouring kernel. Tensors inside the model are taken to be channels last.
    """
    rewrites, source = rewrites_in(steps), match.operands[0]
    is_last = channels_last in rewrites or (not steps and _is_channels_last(match.output))
    copies_input = any(it.copies_input for it in rewrites)
    copies_output = any(it.copies_output for it in rewrites)
    if steps and group.rewritten(steps).edge_masks:
        copies_input = copies_output = True
    is_returned = any(user.op == "output" for user in match.output.users)
    copies_input |= is_last != (_is_channels_last(source) or source.op != "placeholder")
    copies_output |= is_last != (_is_channels_last(match.output) or not is_returned)
    # Two of the group's layers in a row share their form.
    outputs, inputs = {it.output for it in group.matches}, {it.operands[0] for it in group.matches}
    input_passes = output_passes = 0.0
    if copies_input and source not in outputs:
        input_passes = 1 if source.op == "placeholder" or _is_library_op(source) else _FUSED_COPY
    is_written = is_returned or any(map(_is_library_op, match.output.users))
    if is_written and _leaves_epilogue(group, steps):
        output_passes = 1.5 if group.layer.has_residual else 1
    elif copies_output and match.output not in inputs:
        output_passes = 1 if is_written else _FUSED_COPY
    return input_passes, output_passes


def _is_channels_last(node: Node) -> bool:
    return bool(node.meta["val"].movedim(1, -1).is_contiguous())


def _leaves_epilogue(group: LayerGroup, steps: Steps) -> bool:
    layer, rewrites = group.layer, rewrites_in(steps)
    if any(it.fuses_epilogue for it in rewrites):
        return False
    has_bias = layer.bias is not None or bool(layer.norm)
    adds_bias = any(it.includes_bias for it in rewrites)
    return bool(layer.activation) or layer.has_residual or (has_bias and not adds_bias)


def _is_library_op(node: Node) -> bool:
    return op_name(node) in ("convolution", "_convolution", "mm", "addmm", "bmm")


def _pass_us(size_bytes: int, device: torch.device) -> float:
    """Measures one pointwise kernel that reads and writes this many bytes."""
    source, target = torch.ones(2, size_bytes // 4 + 1, device=device)
    return 1e6 * layer_seconds(lambda: torch.neg(source, out=target), device, autotune=False)
