"""Reads a run, a classic table or a trace as a list of cases that can be compared."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from profiler.errors import InputError
from profiler.explain.evidence import Evidence
from profiler.files import (
    FileKind,
    decode_text,
    kind_of_content,
    kind_of_file,
    read_head,
    shown_path,
)
from profiler.runs.classic_reader import read_table
from profiler.runs.compare.trace_cases import total_us, trace_cases
from profiler.runs.folder import RUN_FILE, find_run, load_run
from profiler.runs.records import Case, Run, Value
from profiler.trace.files import find_traces
from profiler.trace.reader import read_trace

Kind = Literal["run", "table", "trace"]

_KINDS: dict[FileKind, Kind] = {
    FileKind.RUN: "run",
    FileKind.TRACE: "trace",
    FileKind.OTHER_JSON: "trace",
    FileKind.ARCHIVE: "table",
    FileKind.TEXT: "table",
}
_MAX_TABLE = 64 << 20


@dataclass
class Results:
    """One side of a comparison."""

    path: str
    kind: Kind
    facts: dict[str, Value | None]  # These describe the environment. None means unknown.
    cases: list[Case]
    folder: Path | None = None  # This folder holds a run's traces.
    missing: int = 0  # An interrupted run never reached this many cases.
    steps: int = 0  # Only a trace has profiler steps, and a total time.
    total_us: float = 0
    peak_bytes: int | None = None


def identify(path: Path) -> tuple[Kind, Path]:
    """Returns what a path holds, judging by its content, and the file that holds it."""
    if path.is_dir():
        if any(path.glob(RUN_FILE)) or any(path.glob(f"*/{RUN_FILE}")):
            return "run", find_run(path)
        if len(traces := find_traces([path])) != 1 or traces == [path]:
            raise InputError(f"{path} holds no run and no single trace. Name a run or a file.")
        path = traces[0]
    if _is_stream(path):
        raise InputError(f"{path} is a pipe or a device, and is read twice. Save it to a file.")
    return _KINDS[kind_of_file(path)], path


def read_results(path: Path) -> Results:
    """Reads whatever the path holds."""
    if _is_stream(path):
        return _table(path)  # Only a table can be read in a single pass.
    kind, file = identify(path)
    if kind == "run":
        results = run_results(load_run(file), file.parent, "")
        return results if file.name == RUN_FILE else replace(results, path=shown_path(file))
    return trace_results(file) if kind == "trace" else _table(file)


def run_results(run: Run, folder: Path | None, name: str) -> Results:
    """Wraps a run. `name` is shown for one that has no folder."""
    facts = {"scenario": run.scenario, **run.environment.facts()}
    missing = max((run.planned or 0) - len(run.cases), 0)
    return Results(shown_path(folder) if folder else name, "run", facts, run.cases, folder, missing)


def trace_results(path: Path) -> Results:
    """Reads a trace, with each of its convolutions and other ops as a case."""
    try:
        trace = read_trace(path)
        cases = trace_cases(trace)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    cards = {card.name for event in trace.events if (card := trace.cards.get(event.device))}
    facts: dict[str, Value | None] = {
        "device": "cuda" if trace.uses_device else "cpu",
        "device_name": ", ".join(sorted(filter(None, cards))) or None,
    }
    usage = Evidence(trace).usage
    return Results(
        shown_path(path),
        "trace",
        facts,
        cases,
        steps=len(trace.steps),
        total_us=total_us(trace),
        peak_bytes=usage.peak_bytes if usage else None,
    )


def as_trace(results: Results) -> Results:
    """Replaces a run of one case with that case's trace, so that it can meet another trace."""
    if results.kind == "trace":
        return results
    traces = [case.trace for case in results.cases if case.trace]
    if not (results.folder and traces):
        raise InputError(
            f"{results.path} has no kernels, so it has nothing in common with a trace. Compare it "
            "with a run or a table."
        )
    if len(traces) > 1:
        raise InputError(
            f"{results.path} has {len(traces)} cases, and a trace is like one. Pick it with "
            "--variants and --set."
        )
    return trace_results(results.folder / Path(traces[0]).name)


def _is_stream(path: Path) -> bool:
    try:
        return path.is_fifo() or path.is_char_device()
    except OSError:  # Reading the file will report the error.
        return False


def _table(path: Path) -> Results:
    data = read_head(path, _MAX_TABLE + 1)
    try:
        if kind_of_content(data) == FileKind.ARCHIVE:
            raise InputError("it is a spreadsheet or an archive. Save the table as CSV.")
        if len(data) > _MAX_TABLE:
            raise InputError("it is not a run or a trace, and is too large for a table.")
        table = read_table(decode_text(data, errors="replace"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Results(
        shown_path(path), "table", {"scenario": table.scenario, "cudnn": table.cudnn}, table.cases
    )
