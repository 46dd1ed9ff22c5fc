"""What the report of a run, a trace or a comparison says, and in which order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Literal

from profiler.explain.attribution.modules import ModuleRow, any_attributed
from profiler.explain.explanation import Overview, TimeRow
from profiler.explain.memory.records import Memory
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.steps.breakdown import StepBreakdown
from profiler.explain.timeline import Timeline
from profiler.runs.compare.records import Comparison
from profiler.runs.neighbours import Step, worst_cases
from profiler.runs.records import Case, Run
from profiler.runs.selection import varying
from profiler.units import duration, plural, size
from profiler.views.blocks import Block, Column, Line, Table
from profiler.views.case_table import costs_table, fastest_variants, leads, rivals, summary_table
from profiler.views.compare_page import compare_page, gate_message, moved_kernels, without_folders
from profiler.views.fusion_page import fusion_blocks
from profiler.views.html import charts
from profiler.views.html.parts import CaseList, Fold, Panels, Part, Report
from profiler.views.loop_page import kinds_of_step, layer_blocks, rank_blocks
from profiler.views.memory_page import owner_blocks, parts_blocks
from profiler.views.module_table import module_tree
from profiler.views.pivot import BROWSER, pivot
from profiler.views.run_remarks import (
    Namer,
    case_namer,
    case_warnings,
    findings_by_cause,
    remarks,
    run_heading,
    unmeasured,
)
from profiler.views.run_verdict import case_in_verdict, run_verdict
from profiler.views.script_tuning import script_tuning_blocks
from profiler.views.steps_page import breakdown_blocks
from profiler.views.sweep_page import finding_counts, is_grid, neighbour_tables
from profiler.views.tables import Detail, alert, counters_table, primitives_table, rows_table
from profiler.views.trace_page import page_findings, trace_heading
from profiler.views.tuning_page import gains_table, measured_gain, tuning_blocks

_MAX_BARS = 32
_MAX_NEIGHBOURS = 12
_NO_FINDING = Line("No finding: none of the known causes of lost time shows here.")


def run_report(
    run: Run, timelines: Sequence[Timeline | str], top: int | None, live: bool, folder: str | None
) -> Report:
    """Builds a run's report. Each case comes with a timeline, or the reason why it has none.

    Commands name the run by `folder`, and are left out without one.
    """
    cases, name, detail = run.cases, case_namer(run), Detail(top, folder=folder, in_browser=True)
    heading, *facts = run_heading(run, live)
    header: list[Part] = [heading, *facts, Line(f"Recorded {run.created}.")]
    if not cases:
        return Report(heading.text, header, {})
    axes = varying([case.params for case in cases])
    fastest = [] if run.is_loop else fastest_variants(cases)
    header += [*run_verdict(run, detail), *_outcome(cases, not (axes or run.is_loop))]
    measured = [case for case in cases if case.status == "ok"]
    grid = is_grid(run)

    def tuning(case: Case) -> list[Block]:
        gain = measured_gain(case, cases)
        return tuning_blocks(case.tuning, name(case), detail, False, gain) if case.tuning else []

    def panel(case: Case, timeline: Timeline | str) -> list[Part]:
        if case.status != "ok":
            return [*unmeasured([case], name, detail)]
        kind = "kernel" if run.device_of(case) != "cpu" else "op (own CPU time)"
        return [
            *map(alert, case.findings),
            *(charts.steps_chart(case.breakdown) if axes else []),
            *_table(case.kernels, kind, detail, "Kernels" if kind == "kernel" else "Ops"),
            *counters_table(case.kernels, detail, "Counters"),
            *primitives_table(case.primitives, detail, "oneDNN"),
            *_table(case.convs, "", detail, "Convolutions"),
            *_table(case.matmuls, "", detail, "Products"),
            *([] if grid else _table(case.roofline, "", detail, "Against the card's limits")),
            *(module_tree(case.modules, detail, "Modules") if any_attributed(case.modules) else []),
            *_table(case.ranges, "range", detail, "Named ranges"),
            *_timeline(timeline, case.memory, detail, "Timeline"),
            *(tuning(case) if axes else []),
        ]

    worst = worst_cases(cases) if grid else []
    first = cases.index(case_in_verdict(run) if measured else cases[0])
    contents = list(map(panel, cases, timelines))
    in_full = 0 if axes else len(cases)  # A sweep's own findings are in each case's panel.
    fusing = any(case.fusion for case in measured)
    sections: dict[str, Sequence[Part]] = {
        "Findings": [
            *((findings_by_cause(measured, name, in_full) or [_NO_FINDING]) if measured else []),
            *(finding_counts(cases) if grid else []),
            *unmeasured(cases, name, Detail(_MAX_NEIGHBOURS)),
            *(Line(f"Warning: {text}", "plain") for text in case_warnings(run)),
        ],
        "Heat maps": _heat_maps(cases, worst, grid) if axes else [],
        "Cases" if axes else "Variants": [
            *(charts.spread_chart(cases, name) if len(cases) <= _MAX_BARS else []),
            CaseList(_marked(summary_table(run, axes), cases, fastest)),
            *remarks(run),
            *([costs_table(measured)] if measured and not axes else []),
        ],
        "Kernels and timeline": [Panels([*map(name, cases)], contents, first)],
        "Roofline": _roofline(measured, name),
        "Fusion": fusion_blocks(measured, name, detail, summary=False) if fusing else [],
        "Tuning": gains_table(cases, name, detail) if axes else [*chain(*map(tuning, cases))],
    }
    if run.is_loop:
        header += rank_blocks(run)
        sections = {
            "Findings": sections["Findings"],
            "Tuning": script_tuning_blocks(run.tuning, detail, in_full=True) if run.tuning else [],
            "Steps": [
                part
                for title, case, mean_us in kinds_of_step(run)
                for part in (*title, *_steps(case.breakdown, mean_us), *layer_blocks(case))
            ],
            **{title: sections[title] for title in ("Kernels and timeline", "Roofline")},
        }
    return Report(heading.text, header, sections)


def trace_report(overview: Overview, top: int | None) -> Report:
    """Builds a trace's report."""
    trace, tables, detail = overview.trace, overview.tables, Detail(top, in_browser=True)
    own = " (own CPU time)" if trace.clock == "cpu" else ""
    modules = [row for row in tables["module"] if isinstance(row, ModuleRow)]
    convs = [row for row in tables["conv"] if isinstance(row, ConvRow)]
    sections: dict[str, Sequence[Part]] = {
        "Findings": [*map(alert, page_findings(trace))] or [_NO_FINDING],
        "Steps": _steps(trace.breakdown, trace.mean_step_us),
        "Kernels": _table(tables["kernel"], "kernel", detail),
        "Convolutions": [*_table(convs, "", detail), *map(Line, trace.notes)],
        "Roofline": [
            *charts.roofline_chart((row.pass_, "", row) for row in convs),
            *_table(tables["roofline"], "", detail),
        ],
        "Products": _table(tables["matmul"], "", detail),
        "Timeline": _timeline(overview.timeline, trace.memory, detail),
        "Ranges": _table(tables["range"], "range", detail),
        "Ops": _table(tables["op"], f"op{own}", detail),
        "Modules": module_tree(modules, detail) if any_attributed(modules) else [],
        "Categories": _table(tables["category"], "category", detail),
    }
    return Report(trace.path, trace_heading(trace), sections)


def compare_report(result: Comparison, top: int | None) -> Report:
    """Builds a comparison's report."""
    result = without_folders(result)
    blocks = compare_page(result, Detail(top))
    table = next(index for index, block in enumerate(blocks) if isinstance(block, Table))
    gate = [gate_message(result)] if result.is_gated else []
    header = [*blocks[:table], *(Line(text, "bad" if result.failed else "plain") for text in gate)]
    sections: dict[str, Sequence[Part]] = {
        "Cases": [charts.ratio_chart(result.rows), *blocks[table:]],
        "Kernels that moved": moved_kernels(result, Detail(top)),
    }
    return Report(f"{result.b.path} against {result.a.path}", header, sections)


def _table(rows: Sequence[TimeRow], title: str, detail: Detail, caption: str = "") -> list[Block]:
    return rows_table(rows, title, detail, caption) if rows else []


def _timeline(
    timeline: Timeline | str, memory: Memory | None, detail: Detail, caption: str = ""
) -> list[Part]:
    """Returns the timeline, and under it the memory."""
    if isinstance(timeline, str):
        parts: list[Part] = [Line(f"No timeline: {timeline}")]
    else:
        parts = [*charts.timeline_chart(timeline, caption), *charts.memory_chart(timeline)]
    if memory:
        blocks = [*parts_blocks(memory), *owner_blocks(memory.owners, detail)]
        parts.append(Fold(f"What is alive at the peak of {size(memory.peak_bytes)}", blocks))
    return parts


def _steps(steps: Sequence[StepBreakdown], mean_us: float | None) -> list[Part]:
    return [*charts.steps_chart(steps), *breakdown_blocks(steps, mean_us)]


def _outcome(cases: list[Case], are_variants: bool) -> list[Line]:
    lines = []
    if are_variants and len(ranked := rivals(cases)) > 1:
        best, *others = ranked
        text = f"Fastest: {best.variant}, {duration(best.median_us)}."
        if tied := [case.variant for case in others if not leads(best, case)]:
            text = f"No variant leads: {best.variant} is within the noise of {', '.join(tied)}."
        lines.append(Line(text, "plain"))
    counts = Counter(case.status for case in cases if case.status != "ok")
    if counts:
        words = " and ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        tone: Literal["bad", "quiet"] = "bad" if counts["failed"] else "quiet"
        lines.append(Line(f"Of {plural(len(cases), 'case')}, {words}. Findings says why.", tone))
    return lines


def _marked(table: Table, cases: Sequence[Case], fastest: Sequence[Case]) -> Table:
    keys = {case.key for case in fastest}
    marks = Column("", ["★ fastest" if case.key in keys else "" for case in cases], "word")
    return Table([*table.columns, marks]) if keys else table


def _roofline(cases: Sequence[Case], name: Namer) -> list[Part]:
    chart = charts.roofline_chart(
        (
            case.variant if row.pass_ == "forward" else f"{case.variant}, {row.pass_}",
            name(case),
            row,
        )
        for case in cases
        for row in case.convs
    )
    tuned = any(case.convs and case.tuning and case.tuning.layers for case in cases)
    note = Line("A tuned case's arithmetic includes the zeros that its rewrites added.")
    return [*chart, note] if chart and tuned else [*chart]


def _heat_maps(cases: Sequence[Case], worst: list[Step], grid: bool) -> list[Block]:
    """Returns one map, or for a large grid one for each variant and pass, which leaves room."""
    numbers = {case.key: number for number, case in enumerate(cases)}
    if not grid:
        return pivot(cases, (), BROWSER, numbers=numbers)
    marked = {step.end.key for step in worst[:_MAX_NEIGHBOURS]}
    facets = defaultdict(list)
    for case in cases:
        facets[f"{case.variant} {case.params.get('pass', '')}".strip()].append(case)
    maps = (pivot(group, marked, BROWSER, title, numbers) for title, group in facets.items())
    scales = [Line("Each map has its own scale of colours.")] if len(facets) > 1 else []
    return [*scales, *chain(*maps), *neighbour_tables(cases, worst, _MAX_NEIGHBOURS)]
