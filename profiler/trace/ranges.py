"""The ranges that a program has named with `record_function` or NVTX, and the work inside them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import TypeVar

import msgspec

from profiler.errors import InputError, unknown_with_hint
from profiler.trace.events import Allocation, DeviceEvent, Launch, Op, Trace, in_backward
from profiler.trace.ranks import pid_of
from profiler.trace.spans import SpanKind, span_kind

NO_RANGES = "Mark your code with torch.profiler.record_function, and record it again."

_START = attrgetter("start")
_OnHost = TypeVar("_OnHost", bound=Op | Launch | Allocation)


def named_ranges(trace: Trace) -> dict[str, list[Op]]:
    """Returns the calls of each range. One inside another of the same name is left out."""
    ranges: dict[str, list[Op]] = defaultdict(list)
    ends: dict[tuple[str, str], int] = {}
    spans = [it for it in trace.spans if span_kind(it.name) != SpanKind.SYNC]
    for each in sorted([*trace.annotations, *spans], key=lambda it: (it.start, -it.end)):
        if each.start >= ends.get((each.name, each.thread), each.start):
            ranges[each.name].append(each)
            ends[each.name, each.thread] = each.end
    return ranges


def inside(call: Op, events: Sequence[_OnHost]) -> Iterator[_OnHost]:
    """Yields those of the events, which are in order, that one call of a range brought about.

    On a GPU, autograd runs a backward pass on a thread of its own while the caller waits.
    """
    first, last = (bisect_left(events, time, key=_START) for time in (call.start, call.end))
    for event in events[first:last]:
        if event.thread == call.thread or (
            pid_of(event.thread) == pid_of(call.thread)
            and in_backward(event if isinstance(event, Op) else event.op)
        ):
            yield event


def launched_by(trace: Trace) -> dict[Launch | Op, list[DeviceEvent]]:
    """Groups the device events by launch, or by op if that is missing, in the host's order."""
    groups = defaultdict(list)
    for event in trace.events:
        if cause := event.launch or event.op:
            groups[cause].append(event)
    return {cause: groups[cause] for cause in sorted(groups, key=_START)}


def check_range(name: str, known: Collection[str]) -> None:
    """Raises InputError unless the name is that of a known range."""
    if name not in known:
        way_out = "--by range lists them." if known else NO_RANGES
        raise InputError(f"{unknown_with_hint('range', name[:200], known)} {way_out}")


def select_range(trace: Trace, name: str) -> Trace:
    """Keeps the work that the host began in the ranges of this name."""
    check_range(name, ranges := named_ranges(trace))

    def kept(events: Sequence[_OnHost]) -> list[_OnHost]:
        found = {event for call in ranges[name] for event in inside(call, events)}
        return [event for event in events if event in found]

    causes = set(kept([*launched_by(trace)]))
    return msgspec.structs.replace(
        trace,
        whole=trace.whole or trace,
        ops=kept(trace.ops),
        spans=kept(trace.spans),
        annotations=kept(trace.annotations),
        launches=kept(trace.launches),
        events=[event for event in trace.events if (event.launch or event.op) in causes],
    )
