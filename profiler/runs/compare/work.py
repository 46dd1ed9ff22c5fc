"""Works out how much slower B must be for its added work alone. Counts have no noise."""

from typing import NamedTuple

from profiler.runs.records import Case


class MoreWork(NamedTuple):
    """What B does more of, and the factor that this would take at A's own speeds."""

    factor: float
    text: str


def more_work(a: Case, b: Case) -> MoreWork:
    """Returns whichever explains more: the arithmetic, or the launches."""
    return max(_arithmetic(a, b), _launches(a, b))


def _arithmetic(a: Case, b: Case) -> MoreWork:
    ours, theirs = ([it.flops for it in c.convs] + [it.flops for it in c.matmuls] for c in (a, b))
    # A plan's arithmetic includes the zeros that its rewrites add, which can make it faster.
    if a.tuning or b.tuning or not (ours and theirs and all(ours) and all(theirs) and a.kernels):
        return MoreWork(1, "")
    ratio = sum(filter(None, theirs)) / sum(filter(None, ours))
    maths_us = sum(it.total_us for it in a.convs) + sum(it.total_us for it in a.matmuls)
    share = min(maths_us / max(_traced_us(a), a.median_us or 0), 1)
    return MoreWork(1 + share * (ratio - 1), f"{ratio:.3g}× the arithmetic")


def _launches(a: Case, b: Case) -> MoreWork:
    """Each kernel is taken to cost what it did in A. On a CPU the kernels are ops."""
    if not (_traced_us(a) and b.launches > a.launches > 0):
        return MoreWork(1, "")
    calls, ratio = {row.name: row.calls for row in b.kernels}, b.launches / a.launches
    expected_us = sum(
        it.total_us * calls.get(it.name, 0) / it.calls for it in a.kernels if it.calls
    )
    # Where the host is the limit, each launch costs about as much as any other.
    host_us = min(a.host_us or 0, a.median_us or 0) * ratio
    factor = max(expected_us / max(_traced_us(a), a.median_us or 0), host_us / (a.median_us or 1))
    return MoreWork(factor, f"{ratio:.3g}× the {'kernels' if a.device_time_us else 'ops'}")


def _traced_us(case: Case) -> float:
    return sum(row.total_us for row in case.kernels)
