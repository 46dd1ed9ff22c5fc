"""The kernel, op and category tables, which count every device event once, and the range table."""

from collections import defaultdict
from statistics import median
from typing import Any

import msgspec

from profiler.explain.kernels.counters import Counters
from profiler.explain.kernels.names import decode_kernel, distinct_labels
from profiler.trace.activity import own_times
from profiler.trace.events import Op, Trace
from profiler.trace.ranges import inside, launched_by, named_ranges

UNATTRIBUTED = "(unattributed)"
UNKNOWN = "(unknown)"


class Row(msgspec.Struct, kw_only=True):
    """The time of everything that has one name."""

    name: str
    calls: int | float
    total_us: float
    median_us: float
    share: float


class KernelRow(Row, kw_only=True):
    """One row of the kernel table, with what the kernel's name says about it."""

    label: str
    library: str | None = None
    role: str | None = None
    algorithm: str | None = None
    dtype: str | None = None
    tile: str | None = None
    tensor_cores: bool | None = None
    counters: Counters | None = None  # These are of its longest launch that was counted.


class OpRow(Row, kw_only=True):
    """One row of the op table."""

    device_events: int | float


def per_call(count: int, repeats: int) -> int | float:
    """Divides a count by the number of calls, and keeps it an integer if it divides evenly."""
    return count / repeats if count % repeats else count // repeats


def kernel_rows(trace: Trace, repeats: int = 1) -> list[KernelRow]:
    """Sums the device events by name, the costliest first."""
    durations = defaultdict(list)
    for event in trace.events:
        durations[event.name].append(event.duration)
    sums = _sums(durations, repeats)
    labels = distinct_labels(row["name"] for row in sums)
    return [
        KernelRow(
            **row | msgspec.to_builtins(decode_kernel(row["name"])) | {"label": labels[row["name"]]}
        )
        for row in sums
    ]


def category_rows(trace: Trace, repeats: int = 1) -> list[Row]:
    """Sums the device events by their kernels' roles."""
    durations = defaultdict(list)
    for event in trace.events:
        durations[str(decode_kernel(event.name).role or UNKNOWN)].append(event.duration)
    return [Row(**row) for row in _sums(durations, repeats)]


def op_rows(trace: Trace, repeats: int = 1) -> list[OpRow]:
    """Sums device time by the op that launched it, or in a CPU trace each op's own time."""
    durations, counts = defaultdict(list), defaultdict[str, int](int)
    times: dict[Op, int] = defaultdict(int) if trace.uses_device else own_times(trace)
    for event in trace.events:
        counts[event.op.name if event.op else UNATTRIBUTED] += 1
        if event.op:
            times[event.op] += event.duration
        else:
            durations[UNATTRIBUTED].append(event.duration)
    for op, time in times.items():
        durations[op.name].append(time)
    return [
        OpRow(**row, device_events=per_call(counts[row["name"]], repeats))
        for row in _sums(durations, repeats)
    ]


def range_rows(trace: Trace, repeats: int = 1) -> list[Row]:
    """Sums the device time that each named range launched, or in a CPU trace its own length."""
    if not (ranges := named_ranges(trace)):
        return []
    events = launched_by(trace)
    causes = [*events]

    def time(call: Op) -> int:
        if not trace.uses_device:
            return call.end - call.start
        return sum(event.duration for cause in inside(call, causes) for event in events[cause])

    durations = {name: [*map(time, calls)] for name, calls in ranges.items()}
    if trace.uses_device:
        whole = sum(event.duration for event in trace.events)
    else:
        on_host = [*trace.ops, *trace.spans, *trace.annotations]
        whole = sum(step.end - step.start for step in trace.steps)
        whole = whole or max(it.end for it in on_host) - min(it.start for it in on_host)
    return [Row(**row) for row in _sums(durations, repeats, whole)]


def cpu_op_rows(trace: Trace, repeats: int) -> list[KernelRow]:
    """A CPU has no kernel events. The ops, with their own times, stand in for them."""
    return [
        KernelRow(
            **{field: getattr(row, field) for field in Row.__struct_fields__},
            # Some TorchScript ops leave no event, so their time is the method's own.
            label="forward (with untraced ops)" if row.name == "forward" else row.name,
            library="CPU op",
        )
        for row in op_rows(trace, repeats)
    ]


def _sums(durations: dict[str, list[int]], repeats: int, whole: int = 0) -> list[dict[str, Any]]:
    totals = {name: sum(times) for name, times in durations.items()}
    whole = whole or sum(totals.values()) or 1
    return [
        {
            "name": name,
            "calls": per_call(len(durations[name]), repeats),
            "total_us": totals[name] / 1e3 / repeats,
            "median_us": median(durations[name]) / 1e3,
            "share": totals[name] / whole,
        }
        for name in sorted(totals, key=lambda name: (-totals[name], name))
    ]
