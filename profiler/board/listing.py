"""The runs and the traces under a log folder. The tab serves these and nothing else."""

import os
from collections.abc import Iterator
from pathlib import Path

from profiler.api.reporting import is_file_inside
from profiler.errors import InputError
from profiler.files import FileKind, kind_of_file
from profiler.runs.compare.inputs import Kind
from profiler.runs.folder import CASE_TRACE, RUN_FILE
from profiler.trace.files import find_json


def find_entries(folder: Path) -> Iterator[tuple[Kind, Path]]:
    """Yields each run and each trace under the folder. A run stands for its own traces."""
    files = [file for file in find_json(folder) if is_file_inside(file, folder)]
    runs = [file for file in files if file.name == RUN_FILE and _kind(file) == FileKind.RUN]
    yield from (("run", file) for file in runs)
    folders = {file.parent for file in runs}
    others = [f for f in files if not (f.parent in folders and CASE_TRACE.fullmatch(f.name))]
    yield from (("trace", file) for file in others if _kind(file) == FileKind.TRACE)


def entry_name(file: Path, folder: Path) -> str:
    """Returns the name under which the tab lists a file."""
    path = file.relative_to(folder)
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _kind(file: Path) -> FileKind | None:
    try:
        return kind_of_file(file)
    except InputError:  # The file is unreadable, or has been deleted since it was listed.
        return None
