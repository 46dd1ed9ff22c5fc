"""The finding that a step which comes round holds much of a loop's time."""

from collections.abc import Sequence

from profiler.explain.findings.finding import Finding
from profiler.explain.steps.breakdown import StepBreakdown, mean_parts


def costly_step(
    period: int,
    usual_us: float,
    costly_us: float,
    breakdown: Sequence[StepBreakdown],
    where: str | None,
) -> Finding:
    """One step in every `period` takes `costly_us`. `breakdown` and `where` are that step's."""
    share = costly_us / (costly_us + (period - 1) * usual_us)
    message = (
        f"One step in {period} takes {costly_us / usual_us:.3g} times as long as the others, and "
        f"so holds {share:.0%} of the time."
    )
    if parts := mean_parts(breakdown):
        name, time_us = next(iter(parts.items()))
        message += f" Its largest part is {name}, with {time_us / sum(parts.values()):.0%}"
        message += f", at {where}." if where else "."
    advice = "Make that step rarer or cheaper. Its own parts and layers are under costly_step."
    cost_us = (costly_us - usual_us) / period
    return Finding("costly_step", message, cost_us, advice, per_step=True, where=where)
