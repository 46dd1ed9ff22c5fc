"""The runs and the traces under a log folder. The tab serves these and nothing else."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from profiler.api.reporting import is_file_inside
from profiler.errors import InputError
from profiler.files import FileKind, kind_of_file, read_head
from profiler.runs.folder import CASE_TRACE, RUN_FILE
from profiler.trace.files import find_json

_NAMED_AS_OURS = re.compile(rf"trace|\.gz$|^{RUN_FILE}$", re.I)
Entry = tuple[Literal["run", "trace", "unreadable"], Path]


def find_entries(folder: Path) -> Iterator[Entry]:
    """Yields each run and each trace under the folder. A run stands for its own traces.

    A file that should be one and is not is unreadable. Its page says why.
    """
    files = [file for file in find_json(folder) if is_file_inside(file, folder)]
    runs = [file for file in files if file.name == RUN_FILE and _kind(file) == FileKind.RUN]
    yield from (("run", file) for file in runs)
    folders = {file.parent for file in runs}
    for file in files:
        if file.parent in folders and (file.name == RUN_FILE or CASE_TRACE.fullmatch(file.name)):
            continue
        if (kind := _kind(file)) == FileKind.TRACE:
            yield "trace", file
        elif kind != FileKind.RUN and (kind is None or _NAMED_AS_OURS.search(file.name)):
            yield "unreadable", file


def entry_name(file: Path, folder: Path) -> str:
    """Returns the name under which the tab lists a file."""
    path = file.relative_to(folder)
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _kind(file: Path) -> FileKind | None:
    try:
        # A copy that failed leaves a file that is empty, or full of zeros.
        return kind_of_file(file) if read_head(file, 64).strip(b"\0") else None
    except InputError:
        return None
