"""The HTML file that `report` and `compare` write."""

from pathlib import Path
from typing import Annotated

import typer

from profiler import units
from profiler.cli.output import remark
from profiler.errors import InputError
from profiler.runs.folder import replace_file
from profiler.views.html.parts import Report


def _checked(file: Path | None) -> Path | None:
    """Checks the name before any work is done, so that a slip cannot replace a trace or a run."""
    if file and file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o takes a file name that ends in .html, not {str(file)!r}.")
    return file


PageFile = Annotated[
    Path | None,
    typer.Option(
        "--out",
        "-o",
        metavar="FILE.html",
        readable=False,
        callback=_checked,
        help="The page to write.",
    ),
]


def save_page(report: Report, file: Path) -> None:
    """Writes the report to the file, replacing it in one step."""
    # The other commands start sooner without this.
    from profiler.views.html.rendering import render

    content = render(report).html.encode()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, content)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give -o another path.") from None
    remark(f"Wrote {file} ({units.size(len(content))})")
