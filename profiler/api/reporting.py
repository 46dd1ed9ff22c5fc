"""Reads a run or a trace, and makes its report. `report` and the TensorBoard tab share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from profiler.errors import InputError
from profiler.explain.explanation import Query
from profiler.explain.files import Unreadable, overview_of
from profiler.explain.timeline import MAX_SPANS, Timeline, step_timeline
from profiler.files import shown_path
from profiler.runs.compare.inputs import identify, read_results
from profiler.runs.compare.matching import compare_results
from profiler.runs.compare.records import Gate
from profiler.runs.folder import RUN_FILE, is_being_measured, load_run
from profiler.runs.mending import mended
from profiler.runs.narrowing import narrowed
from profiler.runs.records import Case
from profiler.runs.selection import pick_cases
from profiler.trace.reader import read_trace
from profiler.views.html.parts import Report
from profiler.views.html.reports import compare_report, run_report, trace_report
from profiler.views.tables import PAGE_ROWS

_SPANS_IN_A_PAGE, _MIN_SPANS = 120_000, 60


@dataclass(frozen=True)
class Wanted:
    """The part of a run or a trace that a report is to show."""

    top: int | None = PAGE_ROWS
    values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    variants: Sequence[str] = ()
    query: Query = field(default_factory=Query)


def report_of(path: Path, wanted: Wanted, served_from: Path | None = None) -> Report:
    """Builds the report. With `served_from`, it starts no process and reads no trace outside it."""
    kind, file = identify(path)
    if kind == "table":
        raise InputError(
            f"{path} is not a run or a trace: it is empty, or not JSON. "
            "For a classic table, use `compare -o`."
        )
    if kind == "trace":
        if wanted.values or wanted.variants:
            raise InputError("--set and --variants pick cases of a run. Leave them out.")
        overview = overview_of(file, wanted.query, in_process=bool(served_from))
        if isinstance(overview, Unreadable):
            raise InputError(f"{overview.path}: {overview.message}")
        # People pass the page on, so it must not show their folders.
        overview.trace.path = Path(overview.trace.path).name
        return trace_report(overview, wanted.top)
    if replace(wanted.query, range_name="") != Query():
        raise InputError("--steps, --max-size and the peaks are for a trace. Leave them out.")
    run = mended(load_run(file), file.parent)
    run.cases = pick_cases(run.cases, wanted.values, wanted.variants)
    if wanted.query.range_name:
        run = narrowed(run, file.parent, wanted.query.range_name)
    share = _SPANS_IN_A_PAGE // (sum(bool(case.trace) for case in run.cases) or 1)
    most = min(max(share, _MIN_SPANS), MAX_SPANS)
    timelines = [_timeline(case, file.parent, most, served_from) for case in run.cases]
    return run_report(run, timelines, wanted.top, is_being_measured(file.parent), _pasteable(file))


def comparison_of(a: Path, b: Path, served_from: Path) -> Report:
    """Builds the report of B against A. It reads no trace outside the folder."""
    sides = [read_results(a), read_results(b)]
    for side in sides:
        for case in side.cases:
            if side.folder and not is_file_inside(
                side.folder / Path(case.trace or "").name, served_from
            ):
                case.trace = None
    return compare_report(compare_results(sides[0], sides[1], Gate()), PAGE_ROWS)


def _pasteable(file: Path) -> str | None:
    """Names a run as seen from the working folder. A page shows no folder above that."""
    path = (file.parent if file.name == RUN_FILE else file).resolve()
    return shown_path(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else None


def _timeline(case: Case, folder: Path, most: int, inside: Path | None) -> Timeline | str:
    name = Path(case.trace or "").name
    if not is_file_inside(folder / name, inside):
        return "its trace is not in the run folder."
    try:
        return step_timeline(read_trace(folder / name), most)
    except InputError as error:
        return f"{name}: {error}"


def is_file_inside(path: Path, folder: Path | None) -> bool:
    """Returns whether the path is a file that lies inside the folder, after following links."""
    try:
        return path.is_file() and (not folder or path.resolve().is_relative_to(folder.resolve()))
    except (OSError, ValueError):
        return False
