"""The module table: each module's own time, without that of the modules inside it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace as with_fields

import msgspec
from msgspec.structs import replace

from profiler.explain.attribution.executed_graph import ExecutedGraph, Module
from profiler.explain.attribution.owners import module_classes, op_owners
from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.explain.ops.roofline_table import is_cached
from profiler.explain.tables import UNATTRIBUTED, per_call
from profiler.trace.activity import own_times
from profiler.trace.events import Op, Trace, in_backward

_ABOUT_THE_WHOLE = ("host_bound", "kernels_lost", "trace_truncated", "events_unread", "not_fused")


class ModuleRow(msgspec.Struct, kw_only=True):
    """One row of the module table."""

    name: str
    type: str | None
    total_us: float
    backward_us: float
    share: float
    device_events: int | float
    main_kernel: str | None
    flops: int | float | None
    roofline_share: float | None
    findings: list[str]
    cached: bool = False  # It passes the roofline because the cache served part of its bytes.
    parent_types: list[str | None] = []  # These are the classes of `parent_paths(name)`.


def parent_paths(name: str) -> list[str]:
    """Returns the paths of the modules around this one, the outermost first."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def any_attributed(rows: list[ModuleRow]) -> bool:
    """Returns whether any of the time could be given to a module."""
    return any(row.name != UNATTRIBUTED for row in rows)


def module_rows(
    evidence: Evidence, graph: ExecutedGraph | None = None, classes: Mapping[str, str] = {}
) -> list[ModuleRow]:
    """Counts every device event once, or in a CPU trace every op's own time.

    `classes` has those of modules that the trace may not name, by their paths.
    """
    trace = evidence.trace
    # A backward op's module is that of its forward op, which a narrowed trace may lack.
    owners = op_owners(trace.whole or trace, graph, evidence.repeats)
    known = {**classes, **module_classes(trace)}
    bare = replace(trace, whole=None, allocations=[], memory_facts=None)
    parts: dict[Module, Trace] = defaultdict(lambda: replace(bare, events=[], ops=[], launches=[]))
    nobody = (UNATTRIBUTED, None)
    for op in trace.ops:
        parts[owners.get(op) or nobody].ops.append(op)
    for event in trace.events:
        parts[owners.get(event.op) or nobody].events.append(event)
    for launch in trace.launches:
        parts[owners.get(launch.op) or nobody].launches.append(launch)
    own = {} if trace.uses_device else own_times(trace)
    whole = sum(own.values()) + sum(event.duration for event in trace.events)
    rows = [
        _row(
            module,
            with_fields(
                evidence, trace=part, median_us=None, primitives=(), is_loop=False, program=None
            ),
            own,
            whole,
        )
        for module, part in parts.items()
        if part.events or any(map(own.get, part.ops))
    ]
    for row in rows:
        row.parent_types = [*map(known.get, parent_paths(row.name))]
    return sorted(rows, key=lambda row: -row.total_us)


def _row(module: Module, part: Evidence, own: dict[Op, int], whole: int) -> ModuleRow:
    work = [(event.op, event.duration) for event in part.trace.events]
    work += [(op, own[op]) for op in part.trace.ops if own]
    total, convs = sum(time for _, time in work), part.convs
    flops = [row.flops for row in convs] + [row.flops for row in part.matmuls]
    limited = part.roofline and all(row.least_us for row in part.roofline)
    least_us = sum(row.least_us or 0 for row in part.roofline) if limited else None
    share = least_us and least_us / part.micros(total)
    codes = [finding.code for finding in find_causes(part)] if module[0] != UNATTRIBUTED else []
    return ModuleRow(
        name=module[0],
        type=module[1],
        total_us=part.micros(total),
        backward_us=part.micros(sum(time for op, time in work if in_backward(op))),
        share=total / (whole or 1),
        device_events=per_call(len(part.trace.events), part.repeats),
        main_kernel=(convs and convs[0].main_kernel) or next((k.name for k in part.kernels), None),
        flops=sum(filter(None, flops)) if flops and all(flops) else None,
        roofline_share=share,
        cached=is_cached(share, part.roofline),
        findings=[code for code in codes if code not in _ABOUT_THE_WHOLE],
    )
