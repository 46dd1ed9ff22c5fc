"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

import profiler
from profiler.cli.options import Values, Variants, parse_values, split
from profiler.cli.output import (
    Format,
    FullNames,
    complain,
    detail_for,
    print_blocks,
    print_text,
    remark,
    top_option,
)
from profiler.cli.page_file import PageFile, save_page
from profiler.views.compare_page import compare_page, comparison_warnings, gate_message
from profiler.views.machine import comparison_grid, to_csv, to_json
from profiler.views.tables import PAGE_ROWS

_ROWS = 12


def compare(
    a: Annotated[
        Path, typer.Argument(metavar="A", readable=False, help="A run, a trace or a classic table.")
    ],
    b: Annotated[Path, typer.Argument(metavar="B", readable=False, help="The one to judge.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if a case is slower by more than this and its noise.",
        ),
    ] = None,
    fail_memory_above: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if a case's peak memory grew by more."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help='Exit with 1 for "cannot tell" too.')
    ] = False,
    values: Values = None,
    variants: Variants = "",
    top: Annotated[int | None, top_option(_ROWS)] = None,
    full_names: FullNames = False,
    format: Format = "table",
    out: PageFile = None,
) -> None:
    """Compare two results, case by case. Needs no GPU."""
    result = profiler.compare(
        a,
        b,
        fail_above=fail_above,
        fail_memory_above=fail_memory_above,
        strict=strict,
        values=parse_values(values),
        variants=split(variants),
    )._record
    if out:
        from profiler.views.html.reports import compare_report

        save_page(compare_report(result, PAGE_ROWS if top is None else top or None), out)
    if format == "json":
        print_text(to_json(result))
    elif format == "csv":
        print_text(to_csv(*comparison_grid(result)))
    else:
        detail = detail_for(format, top, _ROWS, full_names)
        print_blocks(compare_page(result, detail, with_warnings=format == "markdown"), format)
    for warning in comparison_warnings(result):
        complain("warning", warning)
    if result.failed:
        complain("error", gate_message(result))
        raise typer.Exit(1)
    if result.is_gated:
        remark(gate_message(result))
