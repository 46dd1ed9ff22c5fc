"""Findings about a training or serving loop, each with its cost in one step.

A step cannot be shorter than its GPU's work. Each cause therefore costs the host time that it
takes, but at most the idle time that the causes before it have left unexplained.
"""

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops import compiling, python_code, replanning, waiting
from profiler.explain.findings.loops.step_costs import StepCosts

# The steps that were timed with no profiler can show these causes where the recorded ones do not.
_TIMED_CHECKS = [compiling.recompiles, replanning.cudnn_replanning, waiting.input_bound]
_RECORDED_CHECKS = [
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
    results = [check(costs) for check in _TIMED_CHECKS]
    costs.keep_to_the_recorded_steps()
    results += [check(costs) for check in _RECORDED_CHECKS]
    found: dict[str, Finding] = {}
    for finding in filter(None, results):
        found.setdefault(finding.code, finding)
    return [*found.values()], costs
