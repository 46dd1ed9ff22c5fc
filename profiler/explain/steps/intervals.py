"""Sets of stretches of time, in nanoseconds."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from operator import sub
from typing import Protocol


class Timed(Protocol):
    """Anything with a start and an end."""

    @property
    def start(self) -> int:
        """When it starts."""

    @property
    def end(self) -> int:
        """When it ends."""


class Intervals:
    """Stretches that are in order and do not overlap."""

    def __init__(self, starts: list[int], ends: list[int]) -> None:
        self.starts, self.ends = starts, ends
        self._before = [*accumulate(map(sub, ends, starts), initial=0)]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts, self.ends, strict=True)

    def __bool__(self) -> bool:
        return bool(self.starts)

    def __contains__(self, time: int) -> bool:
        index = bisect_right(self.starts, time)
        return index > 0 and time < self.ends[index - 1]

    @property
    def total(self) -> int:
        """Their total length."""
        return self._before[-1]

    def within(self, start: int, end: int) -> int:
        """Returns how much of them lies between these times."""
        first, last = bisect_right(self.ends, start), bisect_left(self.starts, end)
        if first >= last:
            return 0
        outside = max(start - self.starts[first], 0) + max(self.ends[last - 1] - end, 0)
        return self._before[last] - self._before[first] - outside

    def overlap(self, other: "Intervals") -> int:
        """Returns how much of them lies within the others."""
        return sum(self.within(start, end) for start, end in other)

    def without(self, other: "Intervals") -> "Intervals":
        """Returns the parts of them that lie outside the others."""
        cuts = sorted({*self.starts, *self.ends, *other.starts, *other.ends})
        return union((a, b) for a, b in pairwise(cuts) if a in self and a not in other)


def union(stretches: Iterable[tuple[int, int]]) -> Intervals:
    """Returns the times that any of these stretches covers."""
    starts: list[int] = []
    ends: list[int] = []
    for start, end in sorted(stretches):
        if ends and start <= ends[-1]:
            ends[-1] = max(ends[-1], end)
        elif end > start:
            starts.append(start)
            ends.append(end)
    return Intervals(starts, ends)


def covered_by(events: Iterable[Timed]) -> Intervals:
    """Returns the times at which any of these events is going on."""
    return union((event.start, event.end) for event in events)


def layered(layers: Mapping[str, Intervals], rest: str) -> tuple[list[int], list[str]]:
    """Names each moment after the first layer that covers it.

    Returns the times at which the name may change, and the names before, between and after them.
    """
    cuts = sorted({time for layer in layers.values() for time in (*layer.starts, *layer.ends)})
    names = [rest] * (len(cuts) + 1)
    for name, layer in reversed([*layers.items()]):
        for start, end in layer:
            first, last = bisect_right(cuts, start), bisect_right(cuts, end)
            names[first:last] = [name] * (last - first)
    return cuts, names


def pieces(
    cuts: list[int], names: list[str], start: int, end: int
) -> Iterator[tuple[int, int, str]]:
    """Yields the named pieces of what `layered` returned, between two times."""
    first, last = bisect_right(cuts, start), bisect_left(cuts, end)
    for (a, b), name in zip(
        pairwise([start, *cuts[first:last], end]), names[first : last + 1], strict=False
    ):
        yield a, b, name
