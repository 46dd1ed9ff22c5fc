"""The `trace` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import (
    Depth,
    Format,
    FullNames,
    complain,
    detail_for,
    print_blocks,
    print_text,
    top_option,
)
from profiler.cli.trace_options import Reading
from profiler.explain.explanation import By, Explanation
from profiler.explain.files import Unreadable, explain_files
from profiler.trace.files import find_traces
from profiler.views.machine import to_csv, traces_grid, traces_json
from profiler.views.trace_page import trace_page

_ROWS = 15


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
    top: Annotated[int | None, top_option(_ROWS)] = None,
    name_filter: Annotated[
        str,
        typer.Option(
            "--filter",
            metavar="TEXT",
            help="Only rows with this in their name.",
            show_default=False,
        ),
    ] = "",
    depth: Depth = None,
    *,
    reading: Reading,
    full_names: FullNames = False,
    format: Format = "table",
) -> None:
    """Explain traces from torch.profiler. Needs no GPU."""
    by = by or ("module" if depth else None)
    is_page = format in ("table", "markdown")
    table = by if is_page else by or "kernel"
    query = replace(reading.query(), by=table, name_filter=name_filter, depth=depth)
    query = replace(query, per_step=is_page)
    results = explain_files(find_traces(paths), query)
    traces = [result for result in results if isinstance(result, Explanation)]
    errors = [result for result in results if isinstance(result, Unreadable)]

    if traces and format in ("json", "csv"):
        for explained in traces:
            explained.rows = explained.rows[: top or None]
        print_text(
            traces_json(traces, errors) if format == "json" else to_csv(*traces_grid(traces))
        )
    elif traces:
        detail = detail_for(format, top, _ROWS, full_names)
        print_blocks(
            [block for explained in traces for block in trace_page(explained, detail)], format
        )
    # A CSV has no place for findings, so the serious ones become warnings.
    for explained in traces if format == "csv" else []:
        for finding in explained.findings:
            if finding.code in ("trace_truncated", "kernels_lost", "events_unread"):
                complain("warning", f"{explained.path}: {finding.message}")
    for error in errors:
        complain("error", f"{error.path}: {error.message}")
    if errors:
        raise typer.Exit(2)
