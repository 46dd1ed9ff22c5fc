"""The `trace` command."""

import re
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import Format, FullNames, complain, detail_for, print_blocks, print_text
from profiler.errors import InputError
from profiler.explain.peaks import Peaks
from profiler.explain.report import By, Query, TraceReport, Unreadable, explain_files
from profiler.trace.files import find_traces
from profiler.views.machine import to_csv, traces_grid, traces_json
from profiler.views.trace_page import trace_page

_ROWS = 15
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def trace(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH…", readable=False, help=".json or .json.gz files, or folders."
        ),
    ],
    by: Annotated[
        By | None, typer.Option(help="The table. [default: kernel; op for a CPU trace]")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=0, help=f"Rows; 0 for all. [default: {_ROWS} in a table]")
    ] = None,
    name_filter: Annotated[
        str,
        typer.Option(
            "--filter",
            metavar="TEXT",
            help="Only rows with this in their name.",
            show_default=False,
        ),
    ] = "",
    steps: Annotated[
        str, typer.Option(metavar="N[-M],…", help="Only these profiler steps.", show_default=False)
    ] = "",
    peak_tflops: Annotated[
        float | None, typer.Option(help="The card's peak TFLOP/s in the convolutions' dtype.")
    ] = None,
    peak_gbps: Annotated[
        float | None, typer.Option(help="The card's peak memory bandwidth, in GB/s.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most that a file may unpack to. [default: 32GB, and 200 times its size]",
        ),
    ] = None,
    full_names: FullNames = False,
    format: Format = "table",
) -> None:
    """Explain traces from torch.profiler. Needs no GPU."""
    for flag, peak in (("--peak-tflops", peak_tflops), ("--peak-gbps", peak_gbps)):
        if peak is not None and not 1e-6 < peak < 1e12:
            raise InputError(f"{flag} must be a rate above 0, not {peak:g}.")
    query = Query(
        by=by if format in ("table", "markdown") else by or "kernel",
        name_filter=name_filter,
        steps=_parse_steps(steps),
        peaks=Peaks(peak_gbps, peak_tflops),
        max_bytes=None if max_size is None else _parse_size(max_size),
    )
    results = explain_files(find_traces(paths), query)
    reports = [result for result in results if isinstance(result, TraceReport)]
    errors = [result for result in results if isinstance(result, Unreadable)]

    if reports and format in ("json", "csv"):
        for report in reports:
            report.rows = report.rows[: top or None]
        print_text(
            traces_json(reports, errors) if format == "json" else to_csv(*traces_grid(reports))
        )
    elif reports:
        detail = detail_for(format, top, _ROWS, full_names)
        print_blocks([block for report in reports for block in trace_page(report, detail)], format)
    for report in reports if format == "csv" else []:  # a CSV has no room for these
        for finding in report.findings:
            if finding.code in ("trace_truncated", "kernels_lost"):
                complain("warning", f"{report.path}: {finding.message}")
    for error in errors:
        complain("error", f"{error.path}: {error.message}")
    if errors:
        raise typer.Exit(2)


def _parse_steps(text: str) -> list[range]:
    steps = []
    for part in text.split(",") if text else []:
        found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
        if not numbers:
            raise InputError(f"--steps takes numbers and ranges, such as 3,5-7, not {text!r}.")
        steps.append(numbers)
    return steps


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([kmgt]?)b?", text.lower())
    size = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if not size:
        raise InputError(f"--max-size takes a size, such as 500MB or 64GB, not {text!r}.")
    return size
