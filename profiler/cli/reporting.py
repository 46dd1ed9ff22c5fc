"""The `report` and `board` commands."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.options import Values, Variants, parse_values, split
from profiler.cli.output import complain, remark, top_option
from profiler.cli.page_file import PageFile, save_page
from profiler.cli.trace_options import Reading
from profiler.runs.folder import RUNS, find_run
from profiler.views.tables import PAGE_ROWS


def report(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="RUN|TRACE", readable=False, help="The latest run by default."),
    ] = None,
    *,
    out: PageFile,
    values: Values = None,
    variants: Variants = "",
    top: Annotated[int, top_option(PAGE_ROWS)] = PAGE_ROWS,
    reading: Reading,
) -> None:
    """Write a run or a trace as one HTML page. It needs no network."""
    from profiler.api.reporting import Wanted, report_of

    assert out
    wanted = Wanted(top or None, parse_values(values), split(variants), reading.query())
    save_page(report_of(path or find_run(None), wanted), out)


def board(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", readable=False, help="Holds runs or traces.")
    ] = RUNS,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=65535, help="0 takes any. [default: the first free from 6006]"
        ),
    ] = None,
) -> None:
    """Start TensorBoard on the runs and traces. Only this machine can reach it."""
    from profiler.board.server import start

    typer.echo(start(folder, port, lambda text: complain("warning", text)))
    remark("Open that in a browser. Ctrl-C stops it.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
