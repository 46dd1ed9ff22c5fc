"""Findings about a training or serving loop, each with its cost in one step.

A step cannot be shorter than its GPU's work. Each cause therefore costs the host time that it
takes, but at most the idle time that the causes before it have left unexplained.
"""

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops import compiling, python_code, replanning, waiting
from profiler.explain.findings.loops.step_costs import StepCosts

_CHECKS = [
    compiling.recompiles,
    replanning.cudnn_replanning,
    waiting.input_bound,
    waiting.pageable_copies,
    waiting.host_syncs,
    waiting.gpu_shared,
    compiling.graph_breaks,
    python_code.slow_python,
]


def find_loop_causes(evidence: Evidence) -> tuple[list[Finding], StepCosts | None]:
    """Returns the findings, and the account of the step that they were charged to."""
    trace = evidence.trace
    if not evidence.is_loop or trace.truncated or not evidence.loop.windows:
        return [], None
    costs = StepCosts(evidence)
    found: dict[str, Finding] = {}
    for check in _CHECKS:
        if finding := check(costs):
            found.setdefault(finding.code, finding)
    return [*found.values()], costs
