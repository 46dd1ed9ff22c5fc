"""Compares two traces as wholes, which counts the ops that only one of them has."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction

from profiler.runs.compare.inputs import Results
from profiler.runs.records import Case, Key

WHOLE = "whole"  # This parameter marks the row.


def with_whole_rows(a: Results, b: Results) -> tuple[Results, Results, list[str]]:
    """Adds a case for the whole to both sides, and returns them with what had to be assumed."""
    if a.steps and b.steps:
        return _with_whole(a, "step", a.steps), _with_whole(b, "step", b.steps), []
    lacking = "One trace has no" if a.steps or b.steps else "Neither trace has"
    assumption = f"{lacking} profiler steps, so both are taken to hold as many iterations"
    if (factor := _calls_factor(a, b)) != 1:
        assumption += f", though B makes {float(factor):.3g}× the calls of A"
    remedy = "If they do not, record both with a schedule, and call step() after each iteration."
    # If both make the same calls, the other rows cover all their time. Only this row has the peak.
    if _calls(a) != _calls(b) or (a.peak_bytes and b.peak_bytes):
        a, b = _with_whole(a, "trace", 1), _with_whole(b, "trace", 1)
    return a, b, [f"{assumption}. {remedy}"]


def _calls(side: Results) -> dict[Key, int]:
    return {case.key: case.samples or 0 for case in side.cases}


def _with_whole(side: Results, unit: str, count: int) -> Results:
    whole = Case(params={WHOLE: unit}, variant="", status="ok", median_us=side.total_us / count)
    whole.peak_memory_bytes = side.peak_bytes
    return replace(side, cases=[*side.cases, whole])


def _calls_factor(a: Results, b: Results) -> Fraction:
    """Returns the most common ratio of calls among the ops that both traces have."""
    ours, theirs = _calls(a), _calls(b)
    ratios = Counter(Fraction(theirs[key], count) for key, count in ours.items() if key in theirs)
    return ratios.most_common(1)[0][0] if ratios else Fraction(1)
