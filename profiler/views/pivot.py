"""A grid's medians as a heat map that fits a screen."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import log
from statistics import geometric_mean
from typing import NamedTuple

from profiler import units
from profiler.runs.neighbours import ordered
from profiler.runs.records import Case, Key, Value
from profiler.runs.selection import varying
from profiler.views.blocks import Block, Column, Line, Table


class Screen(NamedTuple):
    """How large a heat map may be."""

    rows: int
    columns: int
    width: int  # This is in characters, and includes the indent and the last column's gap.
    wide: bool  # A wide screen prefers more columns to more rows.


TERMINAL, BROWSER = Screen(18, 6, 81, wide=False), Screen(48, 20, 250, wide=True)
_MAX_AXES = 8
_FIGURE_WIDTH = 7
_NEVER_AVERAGED = {"variant", "pass"}

Point = dict[str, Value]
Axes = tuple[str, ...]


def pivot(
    cases: Sequence[Case],
    marked: Collection[Key],
    screen: Screen,
    of: str = "",
    numbers: Mapping[Key, int] | None = None,
) -> list[Block]:
    """Lays the cases out as a heat map, and puts a `!` on the cells that hold a marked case.

    With `numbers`, each cell leads to the slowest of its cases, or to a marked one.
    """
    points = [case.params | {"variant": case.variant} for case in cases]
    axes = varying(points)
    down, across = _arrange(points, axes, len(marked), screen)
    cells = defaultdict(list)
    for point, case in zip(points, cases, strict=True):
        cells[_at(point, down), _at(point, across)].append(case)
    times = {at: [c.median_us for c in group if c.median_us] for at, group in cells.items()}
    means = {at: geometric_mean(medians) for at, medians in times.items() if medians}
    least, most = min(means.values(), default=1), max(means.values(), default=1)
    heat = {at: log(mean / least) / max(log(most / least), 1) for at, mean in means.items()}
    averaged = tuple(axis for axis in axes if axis not in down + across)
    fullest = len(_places(points, averaged))

    def text(at: tuple[tuple[Value, ...], tuple[Value, ...]]) -> str:
        if at not in means:
            return cells[at][0].status if cells.get(at) else ""
        worst = "!" if any(case.key in marked for case in cells[at]) else ""
        partial = "*" if len(times[at]) < fullest else ""
        return worst + partial + units.duration(means[at])

    def number(at: tuple[tuple[Value, ...], tuple[Value, ...]]) -> int | None:
        if not (numbers and cells.get(at)):
            return None
        return numbers[max(cells[at], key=lambda c: (c.key in marked, c.median_us or 0)).key]

    rows = _places(points, down)
    columns = [Column(axis, [str(row[i]) for row in rows], "word") for i, axis in enumerate(down)]
    places = _places(points, across)
    for place, title in zip(places, _titles(across, places), strict=True):
        spots = [(row, place) for row in rows]
        colours, cases_at = [*map(heat.get, spots)], [*map(number, spots)]
        columns.append(Column(title, [*map(text, spots)], heat=colours, cases=cases_at))
    notes = []
    if averaged:
        notes.append(f"Each figure is a geometric mean over {', '.join(averaged)}.")
    if any(0 < len(medians) < fullest for medians in times.values()):
        notes.append("* lacks some of those.")
    if any(case.key in marked for case in cases):
        notes.append("! holds one of the worst cases.")
    caption = f"Medians of {of}" if of else "Medians"
    if across:
        caption += f", with {_listed(across)} across"
    table = Table(columns, caption, " / ".join(across))
    return [table, Line(" ".join(notes))] if notes else [table]


def _arrange(points: list[Point], axes: list[str], marks: int, screen: Screen) -> tuple[Axes, Axes]:
    """Picks the axes for the rows and columns that show the most cells. The rest are averaged."""
    kept = sorted(axes, key=lambda axis: axis not in _NEVER_AVERAGED)[:_MAX_AXES]
    subsets = [s for n in range(len(kept) + 1) for s in combinations(filter(kept.count, axes), n)]

    @cache
    def size(subset: frozenset[str]) -> int:
        return len({_at(point, tuple(subset)) for point in points})

    @cache
    def width(subset: Axes, as_columns: bool) -> int:
        places = _places(points, subset)
        if as_columns:
            titles = (" ".join(map(_word, subset, place)).split() for place in places)
            return sum(2 + max([_FIGURE_WIDTH, *map(len, words)]) for words in titles)
        return sum(2 + max(map(len, map(str, c))) for c in zip(subset, *places, strict=True))

    def merit(down: Axes, across: Axes) -> tuple[int, ...]:
        rows, columns = size(frozenset(down)), size(frozenset(across))
        shown = frozenset(down + across)
        starred = size(shown) * size(frozenset(axes) - shown) > len(points)
        room = screen.width - min(marks, columns) - (columns if starred else 0)
        return (
            len(_NEVER_AVERAGED & {*down, *across}),
            rows <= screen.rows and width(down, False) + width(across, True) <= room,
            size(shown),
            len(shown),
            -rows * columns,
            "variant" in across,
            -max(rows, 2 * columns) if screen.wide else -len(across),
            columns,
        )

    narrow = [subset for subset in reversed(subsets) if size(frozenset(subset)) <= screen.columns]
    ways = [(down, across) for across in narrow for down in subsets if not {*down} & {*across}]
    short = [
        way
        for way in ways
        if size(frozenset(way[0])) <= screen.rows or {*way[0]} <= _NEVER_AVERAGED
    ]
    return max(short, key=lambda way: merit(*way))


def _titles(axes: Axes, places: list[tuple[Value, ...]]) -> list[str]:
    """Returns the columns' titles, in which each axis takes the same lines."""
    words = [list(map(_word, axes, place)) for place in places]
    breaks = [max(word.count("\n") for word in axis) for axis in zip(*words, strict=True)]

    def padded(word: str, most: int) -> str:
        return "\n" * (most - word.count("\n")) + word

    return ["\n".join(map(padded, title, breaks)) or "median" for title in words]


def _listed(axes: Axes) -> str:
    return " and ".join(filter(None, [", ".join(axes[:-1]), *axes[-1:]]))


def _word(axis: str, value: Value) -> str:
    """Formats a value for a column's title. True or False alone would not say of what."""
    if isinstance(value, bool):
        return axis if value else f"no {axis}"
    return str(value).replace("_", "\n") if len(str(value)) > _FIGURE_WIDTH + 3 else str(value)


def _at(point: Point, axes: Axes) -> tuple[Value, ...]:
    return tuple(point.get(axis, "") for axis in axes)


def _places(points: list[Point], axes: Axes) -> list[tuple[Value, ...]]:
    orders = [ordered([point.get(axis, "") for point in points]) for axis in axes]
    places = {_at(point, axes) for point in points}
    return sorted(places, key=lambda place: [*map(list.index, orders, place)])
