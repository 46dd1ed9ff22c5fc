"""Findings: plain functions from the evidence to a cause, its cost and what to try."""

from msgspec.structs import replace

from profiler.explain.evidence import Evidence
from profiler.explain.findings import blocks, completeness, helpers, host, maths
from profiler.explain.findings.finding import Finding, true_cost_us
from profiler.explain.findings.loops import find_loop_causes
from profiler.explain.findings.memory import find_memory_causes

__all__ = ["Finding", "costliest_first", "find_causes"]

_CHECKS = [completeness.trace_truncated, completeness.kernels_lost, completeness.events_unread]
_KERNEL_CHECKS = [
    helpers.layout_transposes,
    helpers.channel_padding,
    helpers.separate_bias,
    helpers.not_fused,
    blocks.upsampled_input,
    blocks.concatenated_input,
    blocks.slow_norms,
    maths.no_tensor_cores,
    maths.native_fallback,
    maths.far_from_roofline,
]


def find_causes(evidence: Evidence) -> list[Finding]:
    """Runs every check, and returns the findings without those that are another's symptom."""
    found, costs = find_loop_causes(evidence)
    checks = _CHECKS if costs and costs.kernels_are_trials else _CHECKS + _KERNEL_CHECKS
    steps = evidence.steps_in_a_call if costs else 1
    # A fix cannot save more than there is, though the profiler makes each op longer than it is.
    true_us = evidence.median_us or (
        costs.step_us * steps if costs and costs.live.step_us else None
    )
    for finding in filter(None, (check(evidence) for check in checks)):
        found.append(replace(finding, cost_us=true_cost_us(evidence, finding.cost_us, true_us)))
    if bound := host.host_bound(evidence) if costs is None else host.host_bound_loop(costs):
        found.append(bound)
    if evidence.program:
        found = [replace(finding, per_step=True) for finding in found]
    return costliest_first([*find_memory_causes(evidence), *found], steps)


def costliest_first(found: list[Finding], steps: float = 1) -> list[Finding]:
    """Sorts findings. A cost that is not for one step covers this many `steps`."""
    return sorted(found, key=lambda it: -it.rank_us / (1 if it.per_step else steps or 1))
