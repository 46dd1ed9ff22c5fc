"""Compares each case of a grid with the cases that differ from it in one parameter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from math import log
from statistics import geometric_mean

from profiler.runs.records import Case, Value, case_key
from profiler.runs.selection import varying

_MUCH_SLOWER = 1.25


@dataclass(frozen=True)
class Step:
    """A move from one case to another that differs in one parameter."""

    axis: str
    start: Case
    end: Case

    @property
    def ratio(self) -> float:
        """The second case's median divided by the first's."""
        return (self.end.median_us or 0) / (self.start.median_us or 1)


@dataclass(frozen=True)
class KernelChange:
    """How often the main kernel changes between two values of one parameter."""

    axis: str
    start: Value
    end: Value
    changed: int
    pairs: int
    before: str  # These two labels describe the most common change.
    after: str
    ratio: float  # This is the geometric mean over the pairs with that change.


def ordered(values: Sequence[Value]) -> list[Value]:
    """Returns the distinct values: numbers sorted, and anything else in its original order."""
    distinct = list(dict.fromkeys(values))
    return distinct if any(isinstance(value, str) for value in distinct) else sorted(distinct)


def worst_cases(cases: Sequence[Case]) -> list[Step]:
    """Finds the cases that are much slower than a neighbour that does no less work."""
    found: dict[object, Step] = {}
    for step in _steps(cases):
        for way in (step, Step(step.axis, step.end, step.start)):
            if way.ratio >= _MUCH_SLOWER and _does_no_more(way) and not _host_noise(way):
                found[way.end.key] = max(found.get(way.end.key, way), way, key=lambda s: s.ratio)
    return sorted(found.values(), key=lambda step: -step.ratio)


def kernel_changes(cases: Sequence[Case]) -> list[KernelChange]:
    """Finds where the main kernel changes. The most frequent and costly changes come first."""
    groups = defaultdict(list)
    for step in _steps(cases):
        if step.start.kernels and step.end.kernels:
            groups[step.axis, step.start.params[step.axis], step.end.params[step.axis]].append(step)
    changes = []
    for (axis, start, end), steps in groups.items():
        swaps = [(step, swap) for step in steps if (swap := kernel_swap(step.start, step.end))]
        if swaps:
            [(usual, _)] = Counter(swap for _, swap in swaps).most_common(1)
            ratio = geometric_mean(step.ratio for step, swap in swaps if swap == usual)
            changes.append(KernelChange(axis, start, end, len(swaps), len(steps), *usual, ratio))
    return sorted(changes, key=lambda c: -c.changed / (c.pairs + 2) * (1 + abs(log(c.ratio))))


def kernel_swap(a: Case, b: Case) -> tuple[str, str] | None:
    """Returns the labels of the main kernels that differ between two cases, if any do."""
    ours, theirs = a.main_kernels, b.main_kernels
    if not (ours and theirs) or ours.keys() == theirs.keys():
        return None
    before, after = (
        " + ".join(label for name, label in one.items() if name not in other) or "none"
        for one, other in ((ours, theirs), (theirs, ours))
    )
    return before, f"{after} (another form)" if before == after else after


def _steps(cases: Sequence[Case]) -> Iterator[Step]:
    cases = [case for case in cases if case.median_us]
    for axis in varying([case.params for case in cases]):
        lines: dict[object, dict[Value, Case]] = defaultdict(dict)
        for case in cases:
            if axis != "pass" and axis in case.params:
                lines[case_key(case.params | {axis: ""}, case.variant)][case.params[axis]] = case
        for line in lines.values():
            values = ordered(list(line))
            pairs = combinations(values, 2) if isinstance(values[0], str) else pairwise(values)
            yield from (Step(axis, line[start], line[end]) for start, end in pairs)


def _host_noise(step: Step) -> bool:
    """Returns whether only the host was slower, with no more launches and little more GPU time."""
    start, end = step.start, step.end
    if not (start.device_time_us and end.device_time_us) or end.launches > start.launches:
        return False
    more_gpu_time = end.device_time_us - start.device_time_us
    return more_gpu_time < ((end.median_us or 0) - (start.median_us or 0)) / 2


def _does_no_more(step: Step) -> bool:
    """Where the arithmetic is unknown, a larger number is taken to mean more work."""
    if step.start.flops and step.end.flops:
        return step.end.flops <= step.start.flops
    start, end = step.start.params[step.axis], step.end.params[step.axis]
    return isinstance(start, str | bool) or isinstance(end, str) or end < start
