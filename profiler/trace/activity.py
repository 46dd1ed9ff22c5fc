"""Where the time went: each device's busy and idle time, and each op's own time on the host."""

from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise

import msgspec

from profiler.trace.events import DeviceEvent, Op, Trace


class Activity(msgspec.Struct):
    """How busy one device was, from the start of its first event to the end of its last."""

    device: int | str | None
    events: int
    streams: int
    busy: int = 0  # This is the time with at least one event running.
    idle: int = 0
    waits: list[int] = []  # These idle stretches ended with a launch that came too late.


def device_activity(trace: Trace) -> list[Activity]:
    """Returns the busy and idle time of each device in the trace."""
    by_device: dict[int | str | None, list[DeviceEvent]] = defaultdict(list)
    for event in trace.events:
        by_device[event.device].append(event)
    # Where steps were left out, the time between the others is not idle time.
    breaks = [b.start for a, b in pairwise(trace.steps) if b.number != a.number + 1]
    return [_activity(by_device[device], breaks) for device in sorted(by_device, key=str)]


def _activity(events: list[DeviceEvent], breaks: list[int]) -> Activity:
    activity = Activity(events[0].device, len(events), len({event.stream for event in events}))
    busy_until = events[0].start
    stretch: object = None
    for event in events:
        launch, gap, previous = event.launch, event.start - busy_until, stretch
        if breaks:
            stretch = bisect_right(breaks, (launch or event).start)
        if gap > 0 and stretch == previous:
            activity.idle += gap
            if launch and launch.end > busy_until and not launch.replays_graph:
                activity.waits.append(gap)
        end = event.start + event.duration
        if end > busy_until:
            activity.busy += event.duration if gap > 0 else end - busy_until
            busy_until = end
    return activity


def own_times(trace: Trace) -> dict[Op, int]:
    """Returns each op's host time, less that of the ops inside it."""
    own = {op: op.end - op.start for op in trace.ops}
    for op in trace.ops:
        if op.parent in own:
            own[op.parent] = max(0, own[op.parent] - (op.end - op.start))
    return own
