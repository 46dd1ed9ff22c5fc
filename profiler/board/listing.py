"""The runs and the traces under a log folder. The tab serves these and nothing else."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from profiler.api.reporting import is_file_inside
from profiler.errors import InputError
from profiler.runs.compare.inputs import Kind, identify
from profiler.runs.folder import RUN_FILE
from profiler.trace.files import find_json
from profiler.trace.source import read_chunks

_TRACE_MARK = re.compile(rb'"(traceEvents|deviceProperties|ph)"\s*:')


def find_entries(folder: Path) -> Iterator[tuple[Kind, Path]]:
    """A run stands for the traces in its folder."""
    files = [file for file in find_json(folder) if is_file_inside(file, folder)]
    runs = [file for file in files if file.name == RUN_FILE and _kind(file) == "run"]
    yield from (("run", file) for file in runs)
    taken = {file.parent for file in runs}
    yield from (("trace", f) for f in files if f.parent not in taken and _kind(f) == "trace")


def entry_name(file: Path, folder: Path) -> str:
    path = file.relative_to(folder)
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _kind(file: Path) -> Kind | None:
    """A log folder holds other JSON as well."""
    try:
        if identify(file)[0] == "run":
            return "run"
        with closing(read_chunks(file)) as chunks:
            return "trace" if _TRACE_MARK.search(next(chunks, b"")) else None
    except InputError:
        return None
