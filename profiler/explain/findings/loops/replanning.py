"""The finding that cuDNN keeps choosing kernels, because the shapes keep changing."""

import re

from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops.step_costs import StepCosts
from profiler.explain.steps.intervals import covered_by
from profiler.explain.steps.loop import starting_in
from profiler.trace.spans import SpanKind

_PLANNED_OP = re.compile(r"aten::((cudnn|miopen)_(depthwise_)?convolution|convolution_backward$)")
_MIN_PLANNING_NS = 1_000_000  # With its plan at hand, such an op takes about a tenth of this.
_MIN_ROUNDS = 3  # Without steps, a weight must meet this many shapes. Fewer may be a warm-up.


def cudnn_replanning(costs: StepCosts) -> Finding | None:
    """Convolutions take the host long on shapes that it has not met, and go on doing so."""
    loop = costs.loop
    if not loop.events:
        return None
    slow, seen, compiling = [], set(), loop.time_in(SpanKind.COMPILE)
    for op in [op for op in loop.ops if op.inputs and _PLANNED_OP.match(op.name)]:
        assert op.inputs
        shapes = op.name, op.inputs.dims, op.inputs.strides
        is_new = shapes not in seen or op.inputs.dims == b"null"
        seen.add(shapes)
        if is_new and op.end - op.start > _MIN_PLANNING_NS and op.start not in compiling:
            # A launch blocks while the GPU's queue is full, which is no planning.
            launching = sum(it.end - it.start for it in starting_in(loop.launches, op))
            if op.end - op.start - launching > _MIN_PLANNING_NS:
                slow.append(op)
    if loop.has_steps:
        later_steps = sum(bool(starting_in(slow, window)) for window in loop.windows[1:])
        recurs = later_steps >= max(1, (len(loop.windows) - 1) // 3)
    else:
        weights = [
            str(op.inputs.decode()[1:2]) for op in slow if op.inputs and "back" not in op.name
        ]
        recurs = len(weights) >= _MIN_ROUNDS * len(set(weights)) > 1 and "[]" not in weights
    if not (recurs and (slow := loop.in_steady_steps(slow))):
        return None
    planning = covered_by(slow)
    autotuning = any(starting_in(loop.spans[SpanKind.SYNC], op) for op in slow)
    trials_ns = sum(loop.computing_within(*each) for each in planning) if autotuning else 0
    planning_us = costs.per_step_us(planning.total)
    if not (cost_us := costs.charge(planning_us, costs.per_step_us(trials_ns))):
        return None
    costs.explained += slow
    costs.kernels_are_trials = autotuning
    library = "MIOpen" if costs.evidence.on_rocm else "cuDNN"
    advice = "Pad or crop the inputs to a few fixed shapes."
    if not costs.evidence.on_rocm:
        advice += " Or tune for sizes that vary, with `fuseprof run --tune` or --also."
    if autotuning:
        advice += " Or turn cudnn.benchmark off, which makes each new shape much cheaper."
    doing = "times its kernels" if autotuning else "builds new plans"
    message = f"The shapes keep changing, so {library} {doing} for {costs.share(cost_us)}."
    forward = [op for op in slow if "backward" not in op.name]
    return costs.finding("cudnn_replanning", message, cost_us, advice, forward or slow)
