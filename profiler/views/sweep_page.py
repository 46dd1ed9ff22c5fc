"""The summary of a grid: a heat map, the worst cases, and where the kernel changes."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from profiler.runs.neighbours import KernelChange, Step, kernel_changes, worst_cases
from profiler.runs.records import Case, Run
from profiler.runs.selection import varying
from profiler.units import duration
from profiler.views.blocks import Block, Column, Line, Table
from profiler.views.pivot import TERMINAL, pivot

_ROWS = 3
_MAX_LISTED = 24  # Any run with more cases is summarised.
_MIN_SUMMARISED = 12  # A sweep with fewer cases is listed.


def is_grid(run: Run) -> bool:
    """Returns whether the cases are so many, or so close, that a summary beats a list."""
    count, axes = len(run.cases), varying([case.params for case in run.cases])
    full = prod(len({case.params.get(axis) for case in run.cases}) for axis in axes)
    swept = bool(run.job and run.job.sweep) and len(axes) > 1
    many = bool(axes) and count > _MAX_LISTED
    return many or (swept and count >= max(_MIN_SUMMARISED, full / 2))


def sweep_summary(cases: Sequence[Case], top: int | None) -> list[Block]:
    """Returns the heat map, and the tables that compare neighbouring cases."""
    most = top and min(top, _ROWS)
    worst = worst_cases(cases)
    marked = {step.end.key for step in worst[:most]}
    return [*pivot(cases, marked, TERMINAL), *neighbour_tables(cases, worst, most)]


def neighbour_tables(cases: Sequence[Case], worst: list[Step], most: int | None) -> list[Block]:
    """Returns the tables of the worst cases and of the kernel changes."""
    blocks: list[Block] = []
    if worst:
        axes = varying([case.params | {"variant": case.variant} for case in cases])
        blocks.append(_worst(worst[:most], axes, len(worst)))
    if changes := kernel_changes(cases):
        blocks.append(_changes(changes[:most], len(changes)))
    return blocks


def finding_counts(cases: Sequence[Case]) -> list[Block]:
    """Returns a line that counts the cases with each finding."""
    counts = Counter(finding.code for case in cases for finding in case.findings)
    listing = ", ".join(f"{code} {count}" for code, count in counts.most_common())
    return [Line(f"Cases with each finding: {listing}.", "plain")] if counts else []


def _worst(steps: list[Step], axes: list[str], count: int) -> Table:
    points = [step.end.params | {"variant": step.end.variant} for step in steps]
    against = [f"{s.ratio:.1f}× {s.axis}={s.start.params[s.axis]}" for s in steps]
    return Table(
        [
            *(Column(axis, [str(point.get(axis)) for point in points], "word") for axis in axes),
            Column("median", [duration(step.end.median_us) for step in steps], spare=1),
            Column("against", against, "word"),
        ],
        f"Slower than a neighbour that does no less work{_of(len(steps), count)}",
    )


def _changes(changes: list[KernelChange], count: int) -> Table:
    return Table(
        [
            Column("step", [f"{c.axis} {c.start} → {c.end}" for c in changes], "text"),
            Column("pairs", [f"{c.changed}/{c.pairs}" for c in changes]),
            Column("most often", [f"{c.before} → {c.after}" for c in changes], "text"),
            Column("time", [f"{c.ratio:.2f}×" for c in changes]),
        ],
        f"Where the main kernel changes{_of(len(changes), count)}",
    )


def _of(shown: int, count: int) -> str:
    return f" ({shown} of {count})" if shown < count else ""
