"""The page for a run: the verdict, the cases side by side, their tables, and the findings."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from profiler import units
from profiler.explain.attribution.module_tree import by_class
from profiler.explain.attribution.modules import any_attributed
from profiler.runs.records import TUNED, Case, Run
from profiler.runs.selection import varying
from profiler.views.blocks import Block, Code, Line
from profiler.views.case_table import costs_table, summary_table
from profiler.views.fusion_page import fusion_blocks
from profiler.views.loop_page import loop_summary
from profiler.views.memory_page import owner_blocks, parts_blocks
from profiler.views.module_table import module_list, module_tree
from profiler.views.run_remarks import (
    Namer,
    case_namer,
    findings_by_cause,
    remarks,
    run_heading,
    unmeasured,
)
from profiler.views.run_verdict import run_verdict
from profiler.views.script_tuning import script_tuning_blocks
from profiler.views.sweep_page import finding_counts, is_grid, sweep_summary
from profiler.views.tables import Detail, counters_table, primitives_table, rows_table
from profiler.views.tuning_page import gains_table, measured_gain, tuning_blocks
from profiler.views.verdict import ACTIONS_SHOWN

RunBy = Literal[
    "case",
    "kernel",
    "conv",
    "matmul",
    "roofline",
    "module",
    "class",
    "fusion",
    "tuning",
    "range",
    "memory",
]

_BRIEF_ROWS = 3
_OP_TABLES = {
    "conv": ("convs", "No convolution op shows in the trace of"),
    "matmul": ("matmuls", "No product or attention is stored for"),
    "roofline": ("roofline", "No GPU time is stored by op for"),
    "range": ("ranges", "No record_function or NVTX range is stored for"),
}


def run_page(run: Run, by: RunBy, detail: Detail) -> list[Block]:
    """Returns the blocks of a run's summary, or of the table that `by` names."""
    cases = run.cases
    axes = varying([case.params for case in cases])
    name = case_namer(run)
    heading, facts, *notes = run_heading(run)
    blocks: list[Block] = [heading, facts, *run_verdict(run, detail), *notes]
    if not cases:
        return blocks
    if by == "case" and run.is_loop:
        tuned = script_tuning_blocks(run.tuning, detail, in_full=False) if run.tuning else []
        return blocks + loop_summary(run, detail) + tuned
    if by == "tuning" and run.tuning:
        return blocks + script_tuning_blocks(run.tuning, detail, in_full=True)
    if by == "case" and is_grid(run):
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
    elif measured and detail.brief:
        return blocks + _brief(measured, name, replace(detail, top=_BRIEF_ROWS))
    elif measured:
        if by == "case":
            blocks.append(costs_table(measured))
        for case in measured if by in ("case", "tuning") else ():
            if case.tuning:
                blocks += tuning_blocks(
                    case.tuning,
                    name(case),
                    detail,
                    summary=by == "case",
                    gain=measured_gain(case, cases),
                )
        if by == "tuning" and not any(case.tuning for case in measured):
            asked = any(case.variant.startswith(TUNED) for case in cases)
            advice = "The reason is above." if asked else "Measure with --tune."
            blocks.append(Line(f"No case was tuned. {advice}"))
        if by == "fusion" and run.is_loop:
            blocks.append(Line("A loop has no fusion report. Use `fuseprof model` for that."))
        elif by in ("case", "fusion"):
            blocks += fusion_blocks(measured, name, detail, summary=by == "case")
        if by in ("case", "module", "class"):
            blocks += _modules(measured, name, detail, by)
        if by in _OP_TABLES:
            blocks += _op_tables(measured, name, detail, by)
        if by == "memory":
            blocks += _memory(measured, name, detail)
        for on_gpu in (True, False) if by in ("case", "kernel") else ():
            group = [case for case in measured if (run.device_of(case) != "cpu") == on_gpu]
            blocks += _details(group, on_gpu, by, detail, name)
    return blocks + findings_by_cause(measured, name)


def _brief(cases: list[Case], name: Namer, detail: Detail) -> list[Block]:
    """Returns the costliest modules and findings, and says where the rest is."""
    blocks: list[Block] = []
    for case in cases:
        if case.tuning:
            blocks += tuning_blocks(
                case.tuning, name(case), detail, summary=True, gain=measured_gain(case, cases)
            )
    for case in [case for case in cases if any_attributed(case.modules)][:1]:
        blocks += module_list(case.modules, f"module, under {name(case)}", detail)
    for case in cases:
        blocks += counters_table(case.kernels, detail, f"Counters, under {name(case)}")
    found = findings_by_cause(cases, name)
    more = len(found) - ACTIONS_SHOWN
    rest = f"{units.plural(more, 'more finding')}, " if more > 0 else ""
    hint = (
        f"With `fuseprof show`, --top 6 adds {rest}kernels, fusion, memory and warm-up costs. "
        "--by module, class, roofline, conv, matmul, kernel or memory shows one table."
    )
    return [*blocks, *found[:ACTIONS_SHOWN], Line(hint)]


def _op_tables(cases: list[Case], name: Namer, detail: Detail, by: RunBy) -> list[Block]:
    field, missing = _OP_TABLES[by]
    blocks: list[Block] = []
    for case in cases:
        rows = getattr(case, field)
        blocks += rows_table(rows, by, detail, name(case)) if rows else []
    if without := ", ".join(name(case) for case in cases if not getattr(case, field)):
        blocks.append(Line(f"{missing}: {without}."))
    return blocks


def _memory(cases: list[Case], name: Namer, detail: Detail) -> list[Block]:
    blocks: list[Block] = []
    for case in cases:
        if case.memory:
            blocks += parts_blocks(case.memory, name(case))
            blocks += owner_blocks(case.memory.owners, detail)
    if without := ", ".join(name(case) for case in cases if not case.memory):
        blocks.append(Line(f"No memory is stored for: {without}."))
    return blocks


def graph_blocks(run: Run) -> list[Block]:
    """Returns the graph that each case's compiler ran, for --graph."""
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


def _modules(cases: list[Case], name: Namer, detail: Detail, by: RunBy) -> list[Block]:
    """Returns each case's module table, or in a summary only the first case's."""
    known = [case for case in cases if any_attributed(case.modules)]
    blocks: list[Block] = []
    for case in known[: 1 if by == "case" else None]:
        if by == "class":
            blocks += module_list(by_class(case.modules), "class", detail, name(case))
        else:
            blocks += module_tree(case.modules, detail, name(case))
    if by == "case":
        if len(known) > 1:
            blocks.append(Line("--by module has the other variants'."))
    elif without := ", ".join(name(case) for case in cases if case not in known):
        blocks.append(Line(f"No modules show in the trace of: {without}."))
    return blocks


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
            (
                head,
                f"{name(head)} (same {what} in {', '.join(map(name, rest))})"
                if rest
                else name(head),
            )
            for head, *rest in alike.values()
        ]

    title, what = ("kernel", "kernels") if on_gpu else ("op (own CPU time)", "ops")
    for case, caption in groups(
        lambda case: ((row.name, row.calls) for row in case.kernels if on_gpu or row.share > 0.05),
        what if on_gpu else "main ops",
    ):
        blocks += rows_table(case.kernels, title, detail, caption) if case.kernels else []
        blocks += counters_table(case.kernels, detail, f"Counters, under {name(case)}")
    for case, caption in groups(
        lambda case: ((p.implementation, p.formats, p.problem, p.calls) for p in case.primitives),
        "primitives",
    ):
        blocks += primitives_table(case.primitives, detail, caption)
    return blocks
