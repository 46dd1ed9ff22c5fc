"""Results go to standard output; progress, warnings and errors to standard error."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.text import Text

from profiler.units import printable
from profiler.views.blocks import Block
from profiler.views.markdown import to_markdown
from profiler.views.tables import Detail
from profiler.views.terminal import draw

FormatName = Literal["table", "json", "csv", "markdown"]
Format = Annotated[FormatName, typer.Option("--format", help="How to print the results.")]
FullNames = Annotated[
    bool, typer.Option("--full-names", help="Show whole kernel names, as the other formats do.")
]

Depth = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Count deeper modules as the one around them."),
]

RangeName = Annotated[
    str,
    typer.Option(
        "--range",
        metavar="NAME",
        help="Only the work inside this record_function or NVTX range.",
        show_default=False,
    ),
]

stderr = Console(stderr=True, highlight=False)


def top_option(usual: int) -> Any:
    """Returns the --top option for a command that shows this many rows by default."""
    help = f"Rows per table; 0 for all. [default: {usual}]"
    return typer.Option(metavar="N", min=0, help=help, show_default=False)


def detail_for(format: FormatName, top: int | None, usual: int, full_names: bool) -> Detail:
    """Decides how much to show. Only the terminal leaves anything out by default."""
    if format == "table":
        return Detail(usual if top is None else top or None, full_names)
    return Detail(top or None, full_names=True)


def print_blocks(blocks: Sequence[Block], format: FormatName) -> None:
    """Prints a page for the terminal, or as Markdown."""
    if format == "markdown":
        print_text(to_markdown(blocks))
    else:
        draw(blocks, Console(highlight=False))


def print_text(text: str) -> None:
    """Prints text as UTF-8, whatever the console's encoding, since it is meant for a file."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def remark(message: str) -> None:
    """Prints a quiet line to standard error."""
    stderr.print(Text(printable(message), "dim"), soft_wrap=True)


def complain(kind: Literal["error", "warning"], message: str) -> None:
    """Prints an error or a warning to standard error."""
    style = "bold red" if kind == "error" else "yellow"
    stderr.print(Text.assemble((f"{kind}: ", style), printable(message)), soft_wrap=True)
