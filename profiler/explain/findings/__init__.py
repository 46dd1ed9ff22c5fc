"""Findings: plain functions from the evidence to a cause, its cost and what to try."""

from math import inf

from profiler.explain.evidence import Evidence
from profiler.explain.findings import completeness, helpers, host, maths
from profiler.explain.findings.finding import Finding

__all__ = ["Finding", "costliest_first", "find_causes"]

_CHECKS = [
    completeness.trace_truncated,
    completeness.kernels_lost,
    host.host_bound,
    helpers.layout_transposes,
    helpers.channel_padding,
    helpers.separate_bias,
    helpers.not_fused,
    maths.no_tensor_cores,
    maths.native_fallback,
    maths.far_from_roofline,
]


def find_causes(evidence: Evidence) -> list[Finding]:
    """Runs every check, and returns the findings."""
    return costliest_first([finding for check in _CHECKS if (finding := check(evidence))])


def costliest_first(found: list[Finding]) -> list[Finding]:
    """Sorts findings. Those with no cost lead, as they qualify the rest."""
    return sorted(found, key=lambda finding: -inf if finding.cost_us is None else -finding.cost_us)
