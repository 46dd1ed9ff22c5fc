"""The page for a run: the cases side by side, then each one's kernels, then the findings."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod
from typing import Literal

from profiler.explain.findings import Finding
from profiler.explain.tables import UNATTRIBUTED
from profiler.runs.records import Case, Run
from profiler.runs.selection import varying
from profiler.views import units
from profiler.views.blocks import Block, Code, Column, Heading, Line, Table
from profiler.views.case_table import costs_table, summary_table
from profiler.views.fusion_page import fusion_blocks
from profiler.views.run_remarks import Namer, environment_line, remarks, unmeasured
from profiler.views.sweep_page import finding_counts, sweep_summary
from profiler.views.tables import Detail, alert, rows_table
from profiler.views.tuning_page import gains_table, tuning_blocks

RunBy = Literal["case", "kernel", "conv", "module", "fusion", "tuning"]

_MOST_LISTED = 24  # more cases than this are summarised
_LEAST_SUMMARISED = 12  # in a sweep


def run_page(run: Run, by: RunBy, detail: Detail) -> list[Block]:
    cases = run.cases
    axes = varying([case.params for case in cases])
    fixed = {k: v for case in cases[:1] for k, v in case.params.items() if k not in axes}
    title = str(fixed.pop(run.scenario, run.scenario))  # a layer or a model is a parameter
    variants = {case.variant for case in cases}
    alone = variants.pop() if axes and len(variants) == 1 else ""

    def name(case: Case) -> str:
        values = units.assignments({key: case.params.get(key, "") for key in axes})
        return values if alone else f"{case.variant} {values}".strip()

    blocks: list[Block] = [Heading(title, f"{alone} {units.assignments(fixed)}".strip())]
    blocks += map(Line, [environment_line(run), *run.notes])
    if not run.complete:
        planned = f" of {run.planned}" if run.planned else ""
        blocks.append(Line(f"This run was interrupted after {len(cases)}{planned} cases.", "bad"))
    if not cases:
        return blocks
    if axes and by == "case" and _is_grid(run, axes):
        blocks += sweep_summary(cases, detail.top)
        blocks += gains_table(cases, name, detail) if detail.top else []
        if detail.top:
            hint = (
                f"{len(cases):,} cases. `show --set KEY=V` picks some, and --top 0 lists them all."
            )
            return [*blocks, *unmeasured(cases, name, detail), *finding_counts(cases), Line(hint)]
    blocks += [summary_table(run, axes), *remarks(run), *unmeasured(cases, name, detail)]
    measured = [case for case in cases if case.status == "ok"]
    if axes and by == "case":
        blocks += gains_table(cases, name, detail)
        blocks.append(
            Line("For the kernels, add --by kernel, or pick cases with show --set KEY=V.")
        )
    elif measured:
        if by == "case":
            blocks.append(costs_table(measured))
        for case in measured if by in ("case", "tuning") else ():
            if case.tuning:
                blocks += tuning_blocks(case.tuning, name(case), detail, summary=by == "case")
        if by == "tuning" and not any(case.tuning for case in measured):
            blocks.append(Line("No case was tuned. Measure with --tune."))
        if by in ("case", "fusion"):
            blocks += fusion_blocks(measured, name, detail, summary=by == "case")
        if by in ("case", "module"):
            blocks += _modules(measured, name, detail, summary=by == "case")
        for on_gpu in (True, False) if by in ("case", "kernel", "conv") else ():
            group = [case for case in measured if (run.device_of(case) != "cpu") == on_gpu]
            blocks += _details(group, on_gpu, by, detail, name)
    return blocks + _findings(measured, name)


def graph_blocks(run: Run) -> list[Block]:
    axes = varying([case.params for case in run.cases])
    graphs: list[Block] = [
        Code(
            case.graph.rstrip(),
            f"{case.variant} {units.assignments({a: case.params[a] for a in axes})}",
        )
        for case in run.cases
        if case.graph
    ]
    return graphs or [Line("No graph was kept. Measure script, frozen or compile with --graph.")]


def _is_grid(run: Run, axes: list[str]) -> bool:
    """Whether a summary says more than a list: the cases are many, or most have neighbours."""
    count = len(run.cases)
    full = prod(len({case.params.get(axis) for case in run.cases}) for axis in axes)
    swept = bool(run.job and run.job.sweep) and len(axes) > 1
    return count > _MOST_LISTED or (swept and count >= max(_LEAST_SUMMARISED, full / 2))


def _modules(cases: list[Case], name: Namer, detail: Detail, summary: bool) -> list[Block]:
    """A summary has the first case's alone."""
    known = [case for case in cases if any(row.name != UNATTRIBUTED for row in case.modules)]
    blocks: list[Block] = []
    for case in known[: 1 if summary else None]:
        blocks += rows_table(case.modules, "", detail, name(case))
    if summary:
        return blocks + [Line("--by module has the other variants'.")] * (len(known) > 1)
    without = ", ".join(name(case) for case in cases if case not in known)
    return blocks + [Line(f"No modules show in the trace of: {without}.")] * bool(without)


def _details(
    cases: list[Case], on_gpu: bool, by: RunBy, detail: Detail, name: Namer
) -> list[Block]:
    """Under `--by case`, cases that ran the same things share the first one's tables."""
    blocks: list[Block] = []

    def groups(key: Callable[[Case], Iterable[object]], what: str) -> list[tuple[Case, str]]:
        alike = defaultdict(list)
        for index, case in enumerate(cases):
            alike[frozenset(key(case)) if by == "case" else index].append(case)
        return [
            (head, name(head) + f" (same {what} in {', '.join(map(name, rest))})" * bool(rest))
            for head, *rest in alike.values()
        ]

    if by == "conv":
        for case in cases:
            blocks += rows_table(case.convs, "", detail, name(case)) if case.convs else []
        if without := ", ".join(name(case) for case in cases if not case.convs):
            blocks.append(Line(f"No convolution op shows in the trace of: {without}."))
        return blocks
    title, what = ("kernel", "kernels") if on_gpu else ("op (own CPU time)", "ops")
    for case, caption in groups(
        lambda case: ((row.name, row.calls) for row in case.kernels if on_gpu or row.share > 0.05),
        what if on_gpu else "main ops",
    ):
        blocks += rows_table(case.kernels, title, detail, caption) if case.kernels else []
    for case, caption in groups(
        lambda case: ((p.implementation, p.formats, p.problem, p.calls) for p in case.primitives),
        "primitives",
    ):
        blocks += _primitives(case, caption, detail)
    return blocks


def _primitives(case: Case, caption: str, detail: Detail) -> list[Block]:
    rows = case.primitives[: detail.top]
    columns = [
        Column("oneDNN primitive", ["+".join([p.name, *p.post_ops]) for p in rows], "word"),
        Column("implementation", [p.implementation for p in rows], "text"),
        Column("formats", [p.formats for p in rows], "text"),
        Column("problem", [p.problem for p in rows], "text", spare=1),
        Column("calls", [units.count(p.calls) for p in rows]),
        Column("CPU time", [units.duration(p.total_us) for p in rows]),
    ]
    more = len(case.primitives) - len(rows)
    return [Table(columns, caption), *[Line(f"{more} more.")] * bool(more)] if rows else []


def _findings(cases: list[Case], name: Namer) -> list[Block]:
    """One entry per cause, worded for the first case that has it."""
    found: dict[str, list[tuple[Case, Finding]]] = defaultdict(list)
    for case in cases:
        for finding in case.findings:
            found[finding.code].append((case, finding))
    blocks: list[Block] = []
    for (case, finding), *rest in sorted(found.values(), key=lambda g: -(g[0][1].cost_us or 1e18)):
        others = ", ".join(name(other) for other, _ in rest)
        also = f"{len(rest)} more cases" if len(rest) > 6 or len(others) > 120 else others
        blocks.append(alert(finding, f"{name(case)}: ", f" Also in {also}." if rest else ""))
    return blocks
