"""Explains one trace with one of its tables, and its findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from profiler.explain.attribution.module_tree import by_class, cut_at_depth
from profiler.explain.attribution.modules import ModuleRow, module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.findings import Finding, find_causes
from profiler.explain.fusion.fused import Fused
from profiler.explain.fusion.groups import fused_groups
from profiler.explain.kernels.rules import CONV_ROLES, Role
from profiler.explain.memory.records import Memory, MemoryRow
from profiler.explain.ops.conv_table import ConvRow, saves_arithmetic
from profiler.explain.ops.matmul_table import MatmulRow
from profiler.explain.ops.peaks import Peaks
from profiler.explain.ops.roofline_table import RooflineRow
from profiler.explain.steps.breakdown import StepBreakdown, mean_parts
from profiler.explain.tables import KernelRow, Row, category_rows, op_rows, range_rows
from profiler.explain.timeline import Timeline, step_timeline
from profiler.trace.events import MATMUL_OP
from profiler.trace.ranges import NO_RANGES, select_range

By = Literal[
    "kernel", "op", "conv", "matmul", "module", "class", "roofline", "category", "range", "memory"
]
TimeRow = Row | ConvRow | MatmulRow | ModuleRow | RooflineRow
AnyRow = TimeRow | MemoryRow

_MIN_CONV_SHARE, _NEARLY_ALL = 0.25, 0.99
_NO_PEAKS = (
    "No peaks are known for this card or dtype. For a share of the roofline, give "
    "--peak-tflops and --peak-gbps."
)
_TABLES: dict[By, Callable[[Evidence], Sequence[TimeRow]]] = {
    "kernel": lambda evidence: evidence.kernels,
    "op": lambda evidence: op_rows(evidence.trace, evidence.repeats),
    "conv": lambda evidence: evidence.convs,
    "matmul": lambda evidence: evidence.matmuls,
    "module": module_rows,
    "roofline": lambda evidence: evidence.roofline,
    "category": lambda evidence: category_rows(evidence.trace, evidence.repeats),
    "range": lambda evidence: range_rows(evidence.trace, evidence.repeats),
}


@dataclass(frozen=True)
class Query:
    """Which part of a trace to explain, and with which table."""

    by: By | None = None  # The default is kernels, or ops for a trace of the CPU alone.
    name_filter: str = ""
    depth: int | None = None  # Deeper modules count as the one around them.
    steps: Sequence[range] = ()
    range_name: str = ""  # The tables have only the work inside the ranges of this name.
    peaks: Peaks = field(default_factory=Peaks)
    max_bytes: int | None = None
    per_step: bool = False  # If the trace marks steps, give a `StepExplanation`.


class DeviceUse(msgspec.Struct):
    """How busy one device was."""

    device: int | str | None
    name: str | None
    events: int
    streams: int
    busy_us: float
    idle_us: float


class Explanation(msgspec.Struct, kw_only=True):
    """One trace in the JSON document of `fuseprof trace`."""

    path: str
    by: By
    clock: Literal["gpu", "cpu"]  # The rows' times were measured on this.
    rank: int | None
    steps: list[int]
    total_us: float  # This is how long it lasts, under the profiler.
    device_time_us: float
    devices: list[DeviceUse]
    fused: list[Fused] | None
    rows: Sequence[AnyRow]
    findings: list[Finding]
    notes: list[str]
    breakdown: list[StepBreakdown]
    mean_step_us: float | None  # This is with no profiler, which only our own recordings know.
    roofline: list[RooflineRow]
    command: str | None  # This measures the costliest convolution alone, if that is costly.
    memory: Memory | None


class StepExplanation(Explanation):
    """The same for a page: each figure is that of the mean step, and no warm-up counts."""


class Overview(NamedTuple):
    """All that a trace has to show, from one reading."""

    trace: Explanation  # Its rows and notes are those of the conv table.
    tables: dict[By, Sequence[TimeRow]]
    timeline: Timeline


def overview(evidence: Evidence, shown: str, query: Query) -> Overview:
    """Works out every table and the timeline, for a report."""
    timeline, evidence = step_timeline(evidence.trace), evidence.of_one_step()
    narrowed = in_range(evidence, query.range_name)
    tables = {by: rows(narrowed) for by, rows in _TABLES.items()}
    return Overview(explain(evidence, shown, query), tables, timeline)


def explain_both(evidence: Evidence, shown: str, query: Query) -> tuple[Explanation, Explanation]:
    """Returns the figures of the whole trace, and those that its page shows."""
    whole, step = explain(evidence, shown, query), evidence.of_one_step()
    return whole, whole if step is evidence else explain(step, shown, query)


def explain(evidence: Evidence, shown: str, query: Query) -> Explanation:
    """Works out the table that the query asks for. `shown` is the path to display."""
    evidence = evidence.of_one_step() if query.per_step else evidence
    trace, total_us = evidence.trace, _total_us(evidence)
    by = query.by or ("kernel" if trace.uses_device else "op")
    wanted, narrowed = query.name_filter.casefold(), in_range(evidence, query.range_name)
    memory = memory_of(evidence, narrowed)
    owners = memory.owners if memory else []
    rows = owners if by == "memory" else _rows(narrowed, by, query.depth)
    return (StepExplanation if evidence.program else Explanation)(
        path=shown,
        by=by,
        clock="gpu" if trace.uses_device else "cpu",
        rank=trace.rank,
        steps=[step.number for step in trace.steps],
        total_us=total_us,
        device_time_us=evidence.device_time_us,
        devices=[
            DeviceUse(
                use.device,
                card.name if (card := trace.cards.get(use.device)) else None,
                use.events,
                use.streams,
                evidence.micros(use.busy),
                max(total_us - evidence.micros(use.busy), 0) if trace.steps else use.idle / 1e3,
            )
            for use in evidence.activity
        ],
        # Without oneDNN's log, a CPU trace that shows no fusion does not prove that there was none.
        fused=fused_groups(evidence) if trace.uses_device else fused_groups(evidence) or None,
        rows=[row for row in rows if wanted in _searchable(row).casefold()],
        findings=find_causes(evidence),
        notes=[
            *([range_note(query.range_name)] if query.range_name else []),
            *(_NOTES[by](evidence) if by in _NOTES else []),
            *_left_out(evidence),
        ],
        breakdown=evidence.breakdown,
        mean_step_us=trace.live.mean_step_us if trace.live else None,
        roofline=evidence.roofline,
        command=costliest_layer_command(evidence.convs, total_us),
        memory=memory,
    )


def in_range(evidence: Evidence, name: str) -> Evidence:
    """Narrows the evidence to the ranges of this name. An empty name leaves it whole."""
    return replace(evidence, trace=select_range(evidence.trace, name)) if name else evidence


def range_note(name: str) -> str:
    """Says what --range has narrowed."""
    return f"The tables have only the range {name!r}. The other figures are for everything."


def memory_of(evidence: Evidence, narrowed: Evidence) -> Memory | None:
    """Returns the memory, with only those owners that ran in the narrowed evidence."""
    if not evidence.usage:
        return None
    return evidence.usage.memory(only=None if narrowed is evidence else narrowed.trace)


def _total_us(evidence: Evidence) -> float:
    """Returns the time of the steps that are marked, or else from the first event to the last."""
    if evidence.program:
        return sum(mean_parts(evidence.breakdown).values())
    if evidence.trace.steps:
        return sum(step.total_us for step in evidence.breakdown)
    return sum(window.end - window.start for window in evidence.loop.extent) / 1e3


def _left_out(evidence: Evidence) -> list[str]:
    whole = evidence.program
    if not (whole and whole.events) or len(whole.events) == len(evidence.trace.events):
        return []
    kept, every = (sum(event.duration for event in it.events) for it in (evidence.trace, whole))
    if kept >= _NEARLY_ALL * every:
        return []
    return [
        f"{1 - kept / every:.0%} of the trace's GPU time lies outside these steps, as a warm-up "
        "does, and is left out. --format json and csv count all of it."
    ]


def costliest_layer_command(convs: Sequence[ConvRow], total_us: float) -> str | None:
    """Returns the command of the costliest convolution, if convolutions take much of the time."""
    if not convs or sum(row.total_us for row in convs) < _MIN_CONV_SHARE * total_us:
        return None
    row = max(convs, key=lambda row: row.total_us)
    # In training, a forward row's layer has a backward pass too.
    backward = row.pass_ == "forward" and any(each.pass_ == "backward" for each in convs)
    return row.command and f"{row.command}{' --backward' * backward} --tune"


def _rows(evidence: Evidence, by: By, depth: int | None) -> Sequence[TimeRow]:
    if by not in ("module", "class"):
        return _TABLES[by](evidence)
    rows = cut_at_depth(module_rows(evidence), depth)
    return by_class(rows) if by == "class" else rows


def _searchable(row: AnyRow) -> str:
    if isinstance(row, ConvRow):
        shapes = ("x".join(map(str, shape or ())) for shape in (row.input, row.weight))
        return " ".join(filter(None, [*shapes, row.pass_, row.algorithm, row.main_kernel]))
    if isinstance(row, MemoryRow):
        return f"{row.name} {row.part} {row.op or ''}"
    if isinstance(row, MatmulRow):
        shapes = ("x".join(map(str, shape)) for shape in row.operands)
        return " ".join([*shapes, row.kind, row.pass_, row.op])
    return f"{row.name} {row.label} {row.library or ''}" if isinstance(row, KernelRow) else row.name


def _module_notes(evidence: Evidence) -> list[str]:
    trace = evidence.trace
    marked = trace.scopes or any(op.hierarchy for op in trace.ops)
    note = "This trace marks no modules. Record with with_stack=True, or with `fuseprof model`."
    return [] if marked else [note]


def _conv_notes(evidence: Evidence) -> list[str]:
    """Says why rows or figures are missing from the conv table."""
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
    if any(row.input and not row.weight for row in rows):
        notes.append("A quantised convolution's weight is packed, so its FLOPs are unknown.")
    if any(row.weight and row.stride is None for row in rows):
        notes.append(
            "This trace has no strides or padding, so FLOPs are known only where it has the "
            "output's shape, and a row can hold convolutions that differ in those alone."
        )
    unrated = [row for row in rows if row.tflops and not row.roofline_share]
    if evidence.trace.events and any(not (row.peak_gbps and row.peak_tflops) for row in unrated):
        notes.append(_NO_PEAKS)
    if any(row.peak_tflops and saves_arithmetic(row.algorithm) for row in unrated):
        notes.append(
            "Winograd and FFT multiply less than the direct method. Where they beat its roofline, "
            "their own is unknown."
        )
    return notes


def _matmul_notes(evidence: Evidence) -> list[str]:
    names = {
        row.name for row in evidence.kernels if row.role in (Role.MATRIX_PRODUCT, Role.ATTENTION)
    }
    loose = sum(
        event.name in names
        and event.op not in evidence.owners
        and not (event.op and any(MATMUL_OP.fullmatch(op.name) for op in event.op.lineage()))
        for event in evidence.trace.events
    )
    note = (
        f"{loose:,} kernels of products or attention have no op that is known here, and so no row."
    )
    return [f"{note} --by kernel lists them."] if loose else []


def _roofline_notes(evidence: Evidence) -> list[str]:
    rows = evidence.roofline
    if rows and not any(row.least_bytes for row in rows):
        return ["No op's work is known. Record with record_shapes=True, and with no CUDA graph."]
    return [_NO_PEAKS] if rows and not any(row.least_us for row in rows) else []


def _memory_notes(evidence: Evidence) -> list[str]:
    note = "This trace has no memory events. Record with profile_memory=True."
    return [] if evidence.usage else [note]


_NOTES: dict[By, Callable[[Evidence], list[str]]] = {
    "memory": _memory_notes,
    "range": lambda evidence: [] if evidence.trace.annotations else [NO_RANGES],
    "conv": _conv_notes,
    "matmul": _matmul_notes,
    "module": _module_notes,
    "class": _module_notes,
    "roofline": _roofline_notes,
}
