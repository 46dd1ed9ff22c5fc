"""Anything that can be compared, as cases: a run, a classic table or a trace."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from profiler.errors import InputError
from profiler.runs.classic_reader import read_table
from profiler.runs.compare.trace_cases import trace_cases
from profiler.runs.folder import RUN_FILE, decode_text, find_run, load_run
from profiler.runs.records import Case, Run, Value
from profiler.trace.files import find_traces
from profiler.trace.reader import read_trace

Kind = Literal["run", "table", "trace"]

_HEAD = 1 << 16
_LARGEST_TABLE = 64 << 20
_TABLE_SUFFIXES = (".csv", ".tsv", ".md", ".markdown")


@dataclass
class Results:
    path: str
    kind: Kind
    facts: dict[str, Value | None]  # of the environment; None is unknown
    cases: list[Case]
    folder: Path | None = None  # of a run's traces
    missing: int = 0  # the cases that an interrupted run never reached


def identify(path: Path) -> tuple[Kind, Path]:
    """What a path holds, judged by its content, and the file that has it."""
    if path.is_dir():
        if any(path.glob(RUN_FILE)) or any(path.glob(f"*/{RUN_FILE}")):
            return "run", find_run(path)
        if len(traces := find_traces([path])) != 1 or traces == [path]:
            raise InputError(f"{path} holds no run and no single trace. Name a run or a file.")
        path = traces[0]
    if _is_stream(path):
        raise InputError(f"{path} is a pipe or a device, and is read twice. Save it to a file.")
    head = _read(path, _HEAD)
    text = decode_text(head, errors="replace").lstrip()
    is_json = re.match(r'\{\s*"|\[\s*\{', text) and path.suffix.lower() not in _TABLE_SUFFIXES
    if not (is_json or head.startswith(b"\x1f\x8b")):
        return "table", path
    return "run" if re.search(r'"(format_version|cases)"\s*:', text) else "trace", path


def read_results(path: Path) -> Results:
    if _is_stream(path):
        return _table(path)  # which, unlike the others, is read once
    kind, file = identify(path)
    if kind == "run":
        results = run_results(load_run(file), file.parent, "")
        return results if file.name == RUN_FILE else replace(results, path=_shown(file))
    return trace_results(file) if kind == "trace" else _table(file)


def run_results(run: Run, folder: Path | None, name: str) -> Results:
    facts = {"scenario": run.scenario, **run.environment.facts()}
    missing = max((run.planned or 0) - len(run.cases), 0)
    return Results(_shown(folder) if folder else name, "run", facts, run.cases, folder, missing)


def trace_results(path: Path) -> Results:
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
    return Results(_shown(path), "trace", facts, cases)


def as_trace(results: Results) -> Results:
    """To be set against a trace, a run must be down to one case, whose trace stands for it."""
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
    except OSError:  # reading it will say why
        return False


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _table(path: Path) -> Results:
    data = _read(path, _LARGEST_TABLE + 1)
    try:
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("it is a spreadsheet or an archive. Save the table as CSV.")
        if len(data) > _LARGEST_TABLE:
            raise InputError("it is not a run or a trace, and is too large for a table.")
        table = read_table(decode_text(data, errors="replace"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Results(
        _shown(path), "table", {"scenario": table.scenario, "cudnn": table.cudnn}, table.cases
    )


def _shown(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")
