"""The `show` command, and the printing of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import profiler
from profiler.cli.options import ROWS, Showing, Values, Variants, parse_values, split
from profiler.cli.output import complain, detail_for, print_blocks, print_text, remark, stderr
from profiler.explain.attribution.module_tree import cut_at_depth
from profiler.files import shown_path
from profiler.runs.classic import classic_table
from profiler.runs.folder import find_run
from profiler.runs.mending import mended
from profiler.runs.narrowing import narrowed
from profiler.runs.records import Run
from profiler.runs.selection import pick_cases
from profiler.views.machine import run_grid, to_csv, to_json
from profiler.views.run_page import graph_blocks, run_page
from profiler.views.run_remarks import case_warnings


def show(
    path: Annotated[
        Path | None, typer.Argument(metavar="RUN", help="A run folder; the latest by default.")
    ] = None,
    values: Values = None,
    variants: Variants = "",
    *,
    showing: Showing,
) -> None:
    """Print a stored run again."""
    stored = profiler.load_run(path)
    run = stored._record
    run.cases = pick_cases(run.cases, parse_values(values), split(variants))
    if showing.format in ("table", "markdown"):
        run = mended(run, stored.folder)
    print_run(run, path or stored.folder, showing)
    remark(f"Recorded {run.created}, in {stored.folder}")


def print_run(run: Run, folder: Path | None, showing: Showing, script: str | None = None) -> None:
    """Prints a run, and its warnings to standard error. `script` is as in `Detail`."""
    format, warnings = showing.format, case_warnings(run)
    by = "module" if showing.depth and showing.by == "case" else showing.by
    if showing.range_name and folder:
        run = narrowed(run, find_run(folder).parent, showing.range_name)
        by = "kernel" if by == "case" else by
    for case in run.cases:
        case.modules = cut_at_depth(case.modules, showing.depth)
    if format == "json":
        print_text(to_json(run))
    elif format == "csv":
        print_text(to_csv(*run_grid(run, by)))
    elif format == "classic":
        table = classic_table(run)
        print_text(to_csv(table.header, table.rows))
        warnings += table.warnings
    else:
        detail = detail_for(format, showing.top, ROWS, showing.full_names)
        is_model = run.job is not None and run.job.kind == "model"
        brief = is_model and by == "case" and format == "table" and showing.top is None
        detail = replace(
            detail, brief=brief, folder=shown_path(folder) if folder else None, script=script
        )
        graphs = graph_blocks(run) if showing.graph else []
        print_blocks([*run_page(run, by, detail), *graphs], format)
    if format == "table":
        stderr.print()
    for warning in warnings:
        complain("warning", warning)
