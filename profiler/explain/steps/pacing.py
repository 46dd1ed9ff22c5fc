"""Finds when each step's work was done, which on a GPU can be long after the host launched it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from profiler.trace.events import DeviceEvent

Step = tuple[int | None, int, int]  # This is a number, a start and an end.

_BACKLOG_NS = 1_000_000  # An idle GPU starts a kernel sooner after its launch than this.


def paced_steps(steps: Sequence[Step], events: Sequence[DeviceEvent]) -> Iterator[Step]:
    """Yields the host's steps, each ending once the GPU has done all that was launched by then."""
    cuts = sorted({time for _, start, end in steps for time in (start, end)})
    done = [*cuts, 0]  # Each is the time by which the work that was launched before a cut is done.
    first_own = None
    for event in events:
        cause = event.launch or event.op
        # An event that leads the trace with no launch was launched before the profiler started.
        if cause is None and first_own is not None:
            continue
        index = bisect_right(cuts, cause.start) if cause else 0
        if index and first_own is None:
            first_own = event
        if (end := event.start + event.duration) > done[index]:
            done[index] = end
    if first_own is None:  # Nothing says which step launched what.
        yield from steps
        return
    # A first kernel that waited so long was behind earlier work, which the trace need not hold.
    launched = (first_own.launch or first_own.op or first_own).start
    if first_own.start - launched > max(_BACKLOG_NS, launched - cuts[0]):
        done[0] = first_own.start
    done[0] = min(done[0], max(first_own.start, cuts[0]))
    latest, moved = done[0], {}
    for cut, time in zip(cuts, done, strict=False):
        moved[cut] = latest = max(latest, time)
    for number, start, end in steps:
        yield number, moved[start], moved[end]
