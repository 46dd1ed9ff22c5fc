"""The calls that need no torch: reading a trace or a run, and comparing."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import get_args

from profiler.api.results import CompareResult, RunResult, TraceResult
from profiler.errors import InputError, unknown
from profiler.explain.explanation import By, Query
from profiler.explain.files import Unreadable, explain_files
from profiler.runs import folder
from profiler.runs.compare.inputs import Results, read_results, run_results, trace_results
from profiler.runs.compare.matching import compare_results
from profiler.runs.selection import pick_cases

Source = str | PathLike[str]


def read_trace(path: Source, *, by: By | None = None) -> TraceResult:
    """Explain a trace from torch.profiler. By default, by kernel; a CPU's trace by op."""
    if by not in (None, *get_args(By)):
        raise unknown("table", str(by), get_args(By))
    [explained] = explain_files([Path(path)], Query(by=by), in_process=True)
    if isinstance(explained, Unreadable):
        raise InputError(f"{explained.path}: {explained.message}")
    return TraceResult(explained)


def load_run(path: Source | None = None) -> RunResult:
    """Open a run folder. By default, the latest under traces/."""
    file = folder.find_run(None if path is None else Path(path))
    return RunResult(folder.load_run(file), file.parent)


def compare(
    a: Source | RunResult | TraceResult,
    b: Source | RunResult | TraceResult,
    *,
    fail_above: float | None = None,
    variants: Sequence[str] = (),
    values: Mapping[str, Sequence[object]] | None = None,
) -> CompareResult:
    """Compare runs, traces or classic tables, as B ÷ A. `variants` and `values` pick cases."""
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise InputError(f"The threshold must be a percentage of 0 or more, not {fail_above:g}.")
    sides = [_results(a, "A"), _results(b, "B")]
    pickable = [side for side in sides if side.kind != "trace"]
    if (values or variants) and not pickable:
        raise InputError("Values and variants pick cases of a run or a table. Leave them out.")
    for side in pickable:
        side.cases = pick_cases(side.cases, values or {}, variants)
    return CompareResult(compare_results(sides[0], sides[1], fail_above))


def _results(source: Source | RunResult | TraceResult, name: str) -> Results:
    if isinstance(source, RunResult):
        return run_results(source._record, source.folder, name)
    if isinstance(source, TraceResult):
        return trace_results(Path(source._record.path))
    return read_results(Path(source))
