"""Explains trace files: one table and the findings for each."""

import gc
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec

from profiler.errors import InputError
from profiler.explain.conv_table import ConvRow
from profiler.explain.evidence import Evidence
from profiler.explain.findings import Finding, find_causes
from profiler.explain.fusion import Fused, fused_groups
from profiler.explain.kernel_rules import CONV_ROLES
from profiler.explain.modules import ModuleRow, module_rows
from profiler.explain.peaks import Peaks
from profiler.explain.tables import KernelRow, Row, category_rows, op_rows
from profiler.explain.timeline import Timeline, step_timeline
from profiler.trace.events import Trace
from profiler.trace.reader import read_trace
from profiler.trace.shards import process_pool
from profiler.trace.steps import select_steps

By = Literal["kernel", "op", "conv", "module", "category"]
AnyRow = Row | ConvRow | ModuleRow
_T = TypeVar("_T")

_TABLES: dict[By, Callable[[Evidence], Sequence[AnyRow]]] = {
    "kernel": lambda evidence: evidence.kernels,
    "op": lambda evidence: op_rows(evidence.trace),
    "conv": lambda evidence: evidence.convs,
    "module": module_rows,
    "category": lambda evidence: category_rows(evidence.trace),
}
_WORTH_A_PROCESS = 500_000  # bytes on disk
_MOST_PROCESSES = 8


@dataclass(frozen=True)
class Query:
    by: By | None = None  # None: kernels, or ops for a trace of the CPU alone
    name_filter: str = ""
    steps: Sequence[range] = ()
    peaks: Peaks = field(default_factory=Peaks)
    max_bytes: int | None = None


class DeviceUse(msgspec.Struct):
    device: int | str | None
    name: str | None
    events: int
    streams: int
    busy_us: float
    idle_us: float


class TraceReport(msgspec.Struct, kw_only=True):
    path: str
    by: By
    clock: Literal["gpu", "cpu"]  # what the rows' times were measured on
    rank: int | None
    steps: list[int]
    device_time_us: float
    devices: list[DeviceUse]
    fused: list[Fused] | None
    rows: Sequence[AnyRow]
    findings: list[Finding]
    notes: list[str]


class Overview(NamedTuple):
    """All that a trace has to show, from one reading."""

    trace: TraceReport  # its rows and notes are the conv table's
    tables: dict[By, Sequence[AnyRow]]
    timeline: Timeline


class Unreadable(msgspec.Struct):
    path: str
    message: str


def explain_files(
    paths: Sequence[Path], query: Query, in_process: bool = False
) -> list[TraceReport | Unreadable]:
    """In the order given. A bad file is one `Unreadable` among the reports."""
    cores = _cores(in_process)
    large = sum(_size(path) > _WORTH_A_PROCESS for path in paths)
    if min(large, cores) < 2:
        return [_try_file(_explain, path, query, cores) for path in paths]
    with process_pool(min(large, cores)) as pool:
        try:
            return list(pool.map(_try_file, repeat(_explain), paths, repeat(query)))
        except futures.BrokenExecutor:
            raise InputError(
                "A reading process was killed, probably for want of memory. Give fewer files."
            ) from None


def overview_of(path: Path, query: Query, in_process: bool = False) -> Overview | Unreadable:
    return _try_file(_overview, path, replace(query, by="conv"), _cores(in_process))


def _cores(in_process: bool) -> int:
    """In a caller's process one, since others could run its main module again."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 1 if in_process else min(cores or 1, _MOST_PROCESSES)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # reading it will say why
        return 0


def _try_file(
    explain: Callable[[Evidence, str, Query], _T], path: Path, query: Query, processes: int = 1
) -> _T | Unreadable:
    shown = os.fsencode(path).decode(errors="replace")
    collecting = gc.isenabled()
    gc.disable()  # reading makes no cycles, and each collection would walk all that it has read
    try:
        trace = read_trace(path, query.max_bytes, processes)
        trace = select_steps(trace, query.steps) if query.steps else trace
        return explain(Evidence(trace, query.peaks), shown, query)
    except InputError as error:
        return Unreadable(shown, str(error))
    except MemoryError:
        return Unreadable(shown, "its events do not fit in memory. Record fewer steps.")
    finally:
        if collecting:
            gc.enable()


def _overview(evidence: Evidence, shown: str, query: Query) -> Overview:
    tables = {by: rows(evidence) for by, rows in _TABLES.items()}
    return Overview(_explain(evidence, shown, query), tables, step_timeline(evidence.trace))


def _explain(evidence: Evidence, shown: str, query: Query) -> TraceReport:
    trace = evidence.trace
    by = query.by or ("kernel" if trace.uses_device else "op")
    wanted = query.name_filter.casefold()
    return TraceReport(
        path=shown,
        by=by,
        clock="gpu" if trace.uses_device else "cpu",
        rank=trace.rank,
        steps=[step.number for step in trace.steps],
        device_time_us=evidence.device_time_us,
        devices=[
            DeviceUse(
                use.device,
                card.name if (card := trace.cards.get(use.device)) else None,
                use.events,
                use.streams,
                use.busy / 1e3,
                use.idle / 1e3,
            )
            for use in evidence.activity
        ],
        # Without oneDNN's log, a CPU trace that shows no fusion does not prove that there was none.
        fused=fused_groups(evidence) if trace.uses_device else fused_groups(evidence) or None,
        rows=[row for row in _TABLES[by](evidence) if wanted in _searchable(row).casefold()],
        findings=find_causes(evidence),
        notes=_conv_notes(evidence) if by == "conv" else _module_notes(trace) * (by == "module"),
    )


def _searchable(row: AnyRow) -> str:
    if isinstance(row, ConvRow):
        shapes = ("x".join(map(str, shape or ())) for shape in (row.input, row.weight))
        return " ".join(filter(None, [*shapes, row.pass_, row.algorithm, row.main_kernel]))
    return f"{row.name} {row.label} {row.library or ''}" if isinstance(row, KernelRow) else row.name


def _module_notes(trace: Trace) -> list[str]:
    marked = trace.scopes or any(op.hierarchy for op in trace.ops)
    note = "This trace marks no modules. Record with `fuseprof model`, or TorchScript with_modules."
    return [] if marked else [note]


def _conv_notes(evidence: Evidence) -> list[str]:
    """Why the conv table has the gaps that it has."""
    notes, rows = [], evidence.convs
    names = {row.name for row in evidence.kernels if row.role in CONV_ROLES}
    loose = sum(e.name in names and e.op not in evidence.owners for e in evidence.trace.events)
    if loose:
        notes.append(
            f"{loose:,} convolution kernels have no convolution op, as under a CUDA graph, and so "
            "no row here. --by kernel lists them."
        )
    if any(row.input is None for row in rows):
        notes.append(
            "Some convolutions have no shapes, and are grouped by their kernels. "
            "Record with record_shapes=True."
        )
    if any(row.input and row.stride is None for row in rows):
        notes.append(
            "This trace has no strides or padding, so FLOPs are known only where it has the "
            "output's shape, and a row can hold convolutions that differ in those alone."
        )
    if evidence.trace.events and any(row.tflops and not row.roofline_share for row in rows):
        notes.append(
            "No peaks are known for this card or dtype. For a share of the roofline, give "
            "--peak-tflops and --peak-gbps."
        )
    return notes
