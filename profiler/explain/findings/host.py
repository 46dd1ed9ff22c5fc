"""The finding that the GPU waits for the host."""

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops.step_costs import StepCosts
from profiler.explain.steps import breakdown

_LIVE_IDLE = 0.25
# Profiling about doubles the host's time, so a trace must show far more idleness than a median.
_TRACED_IDLE = 0.65
_MIN_WAITS = 4


def host_bound(evidence: Evidence) -> Finding | None:
    """The host hands out work more slowly than the GPU does it."""
    if evidence.lost_launches or evidence.trace.truncated or not evidence.activity:
        return None  # Missing kernels would look like idle time.
    if evidence.median_us is None:
        return _from_trace(evidence)
    busy_us = evidence.micros(max(device.busy for device in evidence.activity))
    graphed = any(launch.replays_graph for launch in evidence.trace.launches)
    return host_bound_at(evidence.median_us, busy_us, graphed)


def host_bound_loop(costs: StepCosts) -> Finding | None:
    """The same for a loop, unless its other findings explain why the GPU waits."""
    evidence = costs.evidence
    if not costs.live.step_us:
        return None if costs.charged_us else host_bound(evidence)
    idle_us, rest_us = costs.unexplained_us, costs.step_us - costs.charged_us
    if evidence.lost_launches or not costs.loop.events or idle_us < _LIVE_IDLE * costs.step_us:
        return None
    also = "Without the other causes, the" if costs.charged_us else "The"
    return Finding(
        "host_bound",
        f"{also} GPU works for only {1 - idle_us / rest_us:.0%} of the step: it waits for the "
        "host.",
        idle_us,
        'Try a larger batch, or torch.compile with mode="reduce-overhead". The breakdown says what '
        "the host does meanwhile.",
        per_step=True,
    )


def host_bound_at(median_us: float, busy_us: float, graphed: bool) -> Finding | None:
    """Returns the finding if the GPU is idle for much of this median."""
    idle_us = median_us - busy_us
    if idle_us < _LIVE_IDLE * median_us:
        return None
    return Finding(
        "host_bound",
        f"The GPU works for only {busy_us / median_us:.0%} of the median: it waits for the host.",
        idle_us,
        "This is already a CUDA graph. Give each replay more work."
        if graphed
        else "Replay it as a CUDA graph (the cuda_graph variant), or use a larger batch.",
    )


def _from_trace(evidence: Evidence) -> Finding | None:
    for device in evidence.activity:
        if len(device.waits) < _MIN_WAITS:
            continue
        span, longest = device.busy + device.idle, max(device.waits)
        # One long wait is usually the profiler starting.
        if sum(device.waits) - longest >= _TRACED_IDLE * (span - longest):
            parts, whole = breakdown.mean_parts(evidence.breakdown), "trace"
            busy = device.busy / span
            if len(evidence.activity) == 1 and parts:  # The page's other figures are these too.
                busy = 1 - breakdown.idle_us(parts) / sum(parts.values())
                whole = "step" if evidence.loop.has_steps else whole
            return Finding(
                "host_bound",
                f"GPU {device.device} is busy for {busy:.0%} of the {whole}, and waits for the "
                f"host {round(len(device.waits) / evidence.repeats):,} times. Profiling inflates "
                "idle time, so the true cost is unknown.",
                None,
                "Time it without the profiler. If that is well above the GPU time, try CUDA "
                "graphs or a larger batch, and look for host work between launches.",
            )
    return None
