"""One step of a trace as tracks of spans: the host's ops, and each stream's kernels."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import groupby, islice
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from profiler.explain.attribution.conv_calls import conv_calls
from profiler.explain.attribution.owners import op_owners
from profiler.explain.kernels.names import decode_kernel
from profiler.explain.kernels.rules import MATHS_ROLES, Role
from profiler.explain.memory.curve import MAX_POINTS, Curve, memory_curve
from profiler.explain.memory.ledger import ledger_of
from profiler.trace.events import DeviceEvent, Op, Step, Trace
from profiler.trace.spans import SpanKind, span_kind
from profiler.trace.steps import select_steps

Kind = Literal["annotation", "op", "maths", "moves data", "other kernel"]

_T = TypeVar("_T")

MAX_SPANS = 40_000
_DEEPEST, _MAX_THREADS, _MAX_STREAMS = 5, 3, 6
_RANGE_ROWS, _OPS_FOR_EACH_RANGE = 4, 10
_SHOWN_AS_OPS = (SpanKind.SYNC, SpanKind.COMPILED_REGION)
_MOVING = {Role.LAYOUT_CHANGE, Role.PADDING, Role.SETUP, Role.COPY, Role.FILL}


class Name(NamedTuple):
    """What a span is labelled with."""

    label: str
    detail: str
    kind: Kind


class Owner(NamedTuple):
    """The rows of the conv and module tables that a span belongs to."""

    conv: str | None  # This is the convolution's `key`.
    module: str | None


Span = tuple[int, int, int, int]  # It has a start, a duration, and its name's and owner's indices.


class Track(NamedTuple):
    """One row of the timeline."""

    title: str
    spans: list[Span]


class Timeline(NamedTuple):
    """The tracks of one step. Times are nanoseconds from its start."""

    tracks: list[Track]
    names: list[Name]
    owners: list[Owner]
    memory: Curve | None
    step: int | None  # A trace that marks no steps has None, and is shown from its start.
    end: int  # What is shown ends this many nanoseconds after it begins.
    cut_short: bool  # The step goes on after `end`.
    left_out: int  # This many ops and device events before `end` have no track.


def step_timeline(trace: Trace, most: int = MAX_SPANS) -> Timeline:
    """Lays out the step of median length, since the first often holds the profiler's warm-up."""
    step, ledger, modules = _typical_step(trace), ledger_of(trace), op_owners(trace, None, 1)
    if step:
        trace = select_steps(trace, [range(step.number, step.number + 1)])
    trace, cut = _beginning(trace, most)
    calls, names, owners = conv_calls(trace), dict[Name, int](), dict[Owner, int]()
    keys = {call: call.conv.key for call in {*calls.values()}}
    ranges = _ranges(trace, cut, most // _OPS_FOR_EACH_RANGE)
    firsts = [op.start for op in trace.ops[:1] + ranges[:1]] + [e.start for e in trace.events[:1]]
    origin = min([*firsts, step.start] if step else firsts, default=0)

    def span(name: Name, start: int, end: int, op: Op | None = None) -> Span:
        call, module = calls.get(op), modules.get(op)
        # Without shapes, one key would stand for several rows.
        conv = keys[call] if call and call.conv.input else None
        owner = owners.setdefault(Owner(conv, module[0] if module else None), len(owners))
        return start - origin, end - start, names.setdefault(name, len(names)), owner

    def named(op: Op) -> Name:
        return Name(op.name, (calls[op].conv.shapes or "") if op in calls else "", "op")

    tracks, shown = [], 0
    for index, row in enumerate(_stacked(ranges)):
        spans = [span(Name(it.name, "", "annotation"), it.start, it.end) for it in row]
        tracks.append(Track("annotations" if index == 0 else "", spans))
    for number, ops in enumerate(_busiest(((op.thread, op) for op in trace.ops), _MAX_THREADS), 1):
        levels = defaultdict(list)
        for op in ops:
            if (depth := len([*islice(op.lineage(), _DEEPEST + 1)])) <= _DEEPEST:
                levels[depth].append(span(named(op), op.start, op.end, op))
        for index, depth in enumerate(sorted(levels)):
            tracks.append(Track(f"CPU thread {number}" if index == 0 else "", levels[depth]))
            shown += len(levels[depth])
    for events in _busiest((((e.device, e.stream), e) for e in trace.events), _MAX_STREAMS):
        launched = [(op, [*group]) for op, group in groupby(events, lambda event: event.op)]
        above = [span(named(op), own[0].start, _end(own[-1]), op) for op, own in launched if op]
        kernels = [span(_kernel(it.name), it.start, _end(it), it.op) for it in events]
        if above:
            tracks.append(Track("launched by", above))
        tracks.append(Track(f"GPU {events[0].device}, stream {events[0].stream}", kernels))
        shown += len(kernels)
    end = max((start + length for track in tracks for start, length, *_ in track.spans), default=0)
    if step:
        end = max(end, step.end - origin)
    if cut is not None:  # An op that was running at the cut must not stretch the axis.
        end = max([cut, *map(_end, trace.events)]) - origin
    left_out = len(trace.ops) + len(trace.events) - shown
    points = min(MAX_POINTS, most // _OPS_FOR_EACH_RANGE)
    memory = memory_curve(ledger, origin, origin + end, points) if ledger else None
    return Timeline(
        tracks,
        [*names],
        [*owners],
        memory,
        step.number if step else None,
        end,
        cut is not None,
        left_out,
    )


def _ranges(trace: Trace, cut: int | None, most: int) -> list[Op]:
    """Returns the longest named ranges, such as a wait for the DataLoader, in order."""
    spans = [span for span in trace.spans if span_kind(span.name) not in _SHOWN_AS_OPS]
    ranges = [it for it in [*spans, *trace.annotations] if cut is None or it.start <= cut]
    longest = sorted(ranges, key=lambda it: it.start - it.end)[:most]
    return sorted(longest, key=lambda it: (it.start, -it.end))


def _stacked(ranges: list[Op]) -> list[list[Op]]:
    """Puts each range in the first row that is free, and leaves out those for which none is."""
    rows: list[list[Op]] = []
    for each in ranges:
        if row := next((row for row in rows if row[-1].end <= each.start), None):
            row.append(each)
        elif len(rows) < _RANGE_ROWS:
            rows.append([each])
    return rows


def _typical_step(trace: Trace) -> Step | None:
    """The median also passes over the empty step that stopping the profiler leaves."""
    by_length = sorted(trace.steps, key=lambda step: step.end - step.start)
    return by_length[len(by_length) // 2] if by_length else None


def _beginning(trace: Trace, most: int) -> tuple[Trace, int | None]:
    """Cuts a trace down to the first `most` spans, and returns it with the time of the cut."""
    begun = [(event.launch or event).start for event in trace.events]
    starts = sorted([*(op.start for op in trace.ops), *begun, *begun])
    if len(starts) <= most:
        return trace, None
    events = [e for e, start in zip(trace.events, begun, strict=True) if start <= starts[most]]
    ops = [op for op in trace.ops if op.start <= starts[most]]
    return replace(trace, ops=ops[:most], events=events[:most], launches=[]), starts[most]


def _busiest(keyed: Iterable[tuple[Hashable, _T]], most: int) -> list[list[_T]]:
    """Groups the items by key, and returns the largest groups in the order in which they began."""
    groups = defaultdict(list)
    for key, item in keyed:
        groups[key].append(item)
    kept = sorted(groups, key=lambda key: -len(groups[key]))[:most]
    return [group for key, group in groups.items() if key in kept]


def _kernel(name: str) -> Name:
    info = decode_kernel(name)
    moving: Kind = "moves data" if info.role in _MOVING else "other kernel"
    return Name(info.label, name, "maths" if info.role in MATHS_ROLES else moving)


def _end(event: DeviceEvent) -> int:
    return event.start + event.duration
