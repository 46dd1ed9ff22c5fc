"""The `compare` command."""

import math
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.options import Values, Variants, parse_values, split
from profiler.cli.output import (
    Format,
    FullNames,
    complain,
    detail_for,
    print_blocks,
    print_text,
    remark,
)
from profiler.errors import InputError
from profiler.runs.comparison import compare_results
from profiler.runs.results import read_results
from profiler.runs.selection import pick_cases
from profiler.views.compare_page import compare_page, gate_message
from profiler.views.machine import comparison_csv, to_json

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
    values: Values = None,
    variants: Variants = "",
    top: Annotated[
        int | None, typer.Option(min=0, help=f"Rows; 0 for all. [default: {_ROWS} in a table]")
    ] = None,
    full_names: FullNames = False,
    format: Format = "table",
) -> None:
    """Compare two results, case by case. Needs no GPU."""
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise InputError(f"--fail-above must be a percentage of 0 or more, not {fail_above:g}.")
    sides = [read_results(a), read_results(b)]
    pickable = [side for side in sides if side.kind != "trace"]
    if (values or variants) and not pickable:
        raise InputError("--set and --variants pick cases of a run or a table. Leave them out.")
    for side in pickable:
        side.cases = pick_cases(side.cases, parse_values(values), split(variants))
    result = compare_results(sides[0], sides[1], fail_above)
    if format == "json":
        print_text(to_json(result))
    elif format == "csv":
        print_text(comparison_csv(result))
    else:
        print_blocks(compare_page(result, detail_for(format, top, _ROWS, full_names)), format)
    if result.failed:
        complain("error", gate_message(result))
        raise typer.Exit(1)
    if fail_above is not None:
        remark(gate_message(result))
