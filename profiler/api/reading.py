"""The calls that need no torch: reading a trace or a run, and comparing."""

import gzip
import math
import shutil
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast, get_args

from profiler.api.results import CompareResult, RunResult, TraceResult
from profiler.errors import InputError, unknown
from profiler.explain.explanation import By, Query
from profiler.explain.files import Unreadable, explain_for_api
from profiler.runs import folder
from profiler.runs.compare.inputs import Results, read_results, run_results, trace_results
from profiler.runs.compare.matching import compare_results
from profiler.runs.compare.records import Gate
from profiler.runs.selection import pick_cases

if TYPE_CHECKING:
    from torch.profiler import profile

Source = str | PathLike[str]
_EXPORTED_NAME = "profile.json"


def read_trace(path: "Source | profile", *, by: By | None = None, range: str = "") -> TraceResult:
    """Explain a trace file, or a `torch.profiler.profile` that has stopped.

    By default the table is by kernel, or by op for a CPU's trace. `range` narrows it to the work
    inside the `record_function` of that name.
    """
    if by not in (None, *get_args(By)):
        raise unknown("table", str(by), get_args(By))
    scratch = None
    if not isinstance(path, str | PathLike):
        scratch = _exported(path)
        path = Path(scratch.name, _EXPORTED_NAME)
    explained = explain_for_api(Path(path), Query(by=by, range_name=range))
    if isinstance(explained, Unreadable):
        raise InputError(f"{explained.path}: {explained.message}")
    return TraceResult(*explained, scratch)


def _exported(profiler: Any) -> "TemporaryDirectory[str]":
    """Exports a profiler's trace. Torch allows that only once, so later exports get a copy."""
    if not hasattr(profiler, "export_chrome_trace"):
        kind = type(profiler).__name__
        raise InputError(f"read_trace takes a path or a torch.profiler.profile, not a {kind}.")
    # Under a schedule, each cycle has an inner profiler of its own.
    inner = getattr(profiler, "profiler", profiler)
    if getattr(inner, "kineto_results", None) is None:
        raise InputError("The profiler has no trace yet. Read it after its `with` block.")
    if (scratch := vars(inner).get("_fuseprof_export")) is None:
        scratch = TemporaryDirectory()
        file = Path(scratch.name, _EXPORTED_NAME)
        try:
            profiler.export_chrome_trace(str(file))
        except RuntimeError:
            raise InputError(
                "This profiler has exported its trace already, which torch allows only once. "
                "Give read_trace that file."
            ) from None

        def export_again(target: str, *_: object, **__: object) -> None:
            opener: Any = gzip.open if str(target).endswith(".gz") else open
            with file.open("rb") as source, opener(target, "wb") as copy:
                shutil.copyfileobj(source, copy)

        vars(inner).update(_fuseprof_export=scratch, export_chrome_trace=export_again)
    return cast("TemporaryDirectory[str]", scratch)


def load_run(path: Source | None = None) -> RunResult:
    """Open a run folder. By default, the latest under traces/."""
    file = folder.find_run(None if path is None else Path(path))
    return RunResult(folder.load_run(file), file.parent)


def compare(
    a: Source | RunResult | TraceResult,
    b: Source | RunResult | TraceResult,
    *,
    fail_above: float | None = None,
    fail_memory_above: float | None = None,
    strict: bool = False,
    variants: Sequence[str] = (),
    values: Mapping[str, Sequence[object]] | None = None,
) -> CompareResult:
    """Compare runs, traces or classic tables, as B ÷ A. `variants` and `values` pick cases."""
    for limit in (fail_above, fail_memory_above):
        if limit is not None and not 0 <= limit < math.inf:
            raise InputError(f"The threshold must be a percentage of 0 or more, not {limit:g}.")
    sides = [_results(a, "A"), _results(b, "B")]
    pickable = [side for side in sides if side.kind != "trace"]
    if (values or variants) and not pickable:
        raise InputError("Values and variants pick cases of a run or a table. Leave them out.")
    for side in pickable:
        side.cases = pick_cases(side.cases, values or {}, variants)
    return CompareResult(
        compare_results(sides[0], sides[1], Gate(fail_above, fail_memory_above, strict))
    )


def _results(source: Source | RunResult | TraceResult, name: str) -> Results:
    if isinstance(source, RunResult):
        return run_results(source._record, source.folder, name)
    if isinstance(source, TraceResult):
        return trace_results(Path(source._record.path))
    return read_results(Path(source))
