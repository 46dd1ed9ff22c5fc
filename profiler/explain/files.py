"""Reads and explains trace files. Large ones are read in parallel."""

import gc
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from profiler.errors import InputError
from profiler.explain.evidence import Evidence
from profiler.explain.explanation import (
    Explanation,
    Overview,
    Query,
    explain,
    explain_both,
    overview,
)
from profiler.files import shown_path
from profiler.trace.process_pool import process_pool
from profiler.trace.reader import read_trace
from profiler.trace.steps import select_steps

_T = TypeVar("_T")
_WORTH_A_PROCESS = 500_000  # A file with more bytes on disk gets its own process.
_MAX_PROCESSES = 8


class Unreadable(msgspec.Struct):
    """A file that could not be read, and the reason."""

    path: str
    message: str


def explain_files(paths: Sequence[Path], query: Query) -> list[Explanation | Unreadable]:
    """Returns a result for each file, in the order given, even if some are unreadable."""
    cores = _cores(in_process=False)
    large = sum(_size(path) > _WORTH_A_PROCESS for path in paths)
    if min(large, cores) < 2:
        return [_try_file(explain, path, query, cores) for path in paths]
    with process_pool(min(large, cores)) as pool:
        try:
            pending = [pool.submit(_try_file, explain, path, query) for path in paths]
            return [each.result() for each in pending]
        except futures.BrokenExecutor:
            raise InputError(
                "A reading process was killed, probably for want of memory. Give fewer files."
            ) from None


def explain_for_api(path: Path, query: Query) -> tuple[Explanation, Explanation] | Unreadable:
    """Reads one file in this process, and returns its whole figures and those for its page."""
    return _try_file(explain_both, path, query)


def overview_of(path: Path, query: Query, in_process: bool = False) -> Overview | Unreadable:
    """Reads one file, and works out everything that a report shows."""
    return _try_file(overview, path, replace(query, by="conv"), _cores(in_process))


def _cores(in_process: bool) -> int:
    """The API uses one, since a new process could run the caller's main module again."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 1 if in_process else min(cores or 1, _MAX_PROCESSES)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading the file will report the error.
        return 0


def _try_file(
    how: Callable[[Evidence, str, Query], _T], path: Path, query: Query, processes: int = 1
) -> _T | Unreadable:
    shown = shown_path(path)
    collecting = gc.isenabled()
    gc.disable()  # Reading makes no cycles, and each collection would walk everything read so far.
    try:
        trace = read_trace(path, query.max_bytes, processes)
        trace = select_steps(trace, query.steps) if query.steps else trace
        return how(Evidence(trace, query.peaks, is_loop=True), shown, query)
    except InputError as error:
        return Unreadable(shown, str(error))
    except MemoryError:
        return Unreadable(shown, "its events do not fit in memory. Record fewer steps.")
    finally:
        if collecting:
            gc.enable()
