"""Memory over a stretch of time, thinned out for a chart."""

from typing import NamedTuple

from profiler.explain.memory.ledger import Ledger
from profiler.explain.memory.records import PARTS, adding_up

MAX_POINTS = 600


class Curve(NamedTuple):
    """Each part's bytes from each time on. Times are nanoseconds from the start of the stretch."""

    device: str
    times: list[int]
    parts: dict[str, list[int]]


def memory_curve(ledger: Ledger, start: int, end: int, most: int = MAX_POINTS) -> Curve | None:
    """Keeps the highest and the last moment of each short interval, so that no peak is lost."""
    width = (end - start) // max(most // 2, 1) + 1
    highest: dict[int, tuple[int, int, dict[str, int]]] = {}
    last = {-1: (0, ledger.throughout.total(), dict(ledger.throughout))}
    for event, total, parts, _ in ledger.moments():
        if event.start > end:
            break
        index = max((event.start - start) // width, -1)
        last[index] = max(event.start - start, 0), max(total, 0), dict(parts)
        if index >= 0 and (index not in highest or total > highest[index][1]):
            highest[index] = last[index]
    if not highest:
        return None
    points = sorted(
        {it[:2]: it for it in (*last.values(), *highest.values())}.values(), key=lambda it: it[0]
    )
    if ledger.has_totals and ledger.events[0].start >= start:  # The total before it is unknown.
        points[0] = 0, *points[1][1:]
    points.append((end - start, *points[-1][1:]))
    stacks = [adding_up(parts if ledger.has_addresses else {}, total) for _, total, parts in points]
    series = {name: [it.get(name, 0) for it in stacks] for name in PARTS}
    times = [time for time, _, _ in points]
    return Curve(ledger.device, times, {name: it for name, it in series.items() if any(it)})
