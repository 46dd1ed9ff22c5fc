"""The `show` command, and the printing of a run."""

from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.options import ROWS, Showing, Values, Variants, parse_values, split
from profiler.cli.output import complain, detail_for, print_blocks, print_text, remark, stderr
from profiler.runs.classic import classic_table
from profiler.runs.folder import find_run, load_run
from profiler.runs.records import Run
from profiler.runs.selection import pick_cases
from profiler.views.machine import run_csv, to_csv, to_json
from profiler.views.run_page import case_warnings, run_page


def show(
    path: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run folder; the latest by default.")
    ] = None,
    values: Values = None,
    variants: Variants = "",
    *,
    showing: Showing,
) -> None:
    """Print a stored run again."""
    file = find_run(path)
    run = load_run(file)
    run.cases = pick_cases(run.cases, parse_values(values), split(variants))
    print_run(run, showing)
    remark(f"Recorded {run.created}, in {file.parent}")


def print_run(run: Run, showing: Showing) -> None:
    format, warnings = showing.format, case_warnings(run)
    if format == "json":
        print_text(to_json(run))
    elif format == "csv":
        print_text(run_csv(run, showing.by))
    elif format == "classic":
        table = classic_table(run)
        print_text(to_csv(table.header, table.rows))
        warnings += table.warnings
    else:
        detail = detail_for(format, showing.top, ROWS, showing.full_names)
        print_blocks(run_page(run, showing.by, detail), format)
    if format == "table":
        stderr.print()
    for warning in warnings:
        complain("warning", warning)
