"""Works out the figures and findings that need more than one case."""

from collections import defaultdict
from collections.abc import Sequence

from profiler.explain.findings import Finding
from profiler.runs.records import Case, case_key

_UNEQUAL_WORK = "unequal_work"
_EQUAL = 1.02


def relate(cases: Sequence[Case]) -> None:
    """Sets each case's `backward_us` and its `unequal_work` finding, replacing earlier ones."""
    medians = {case.key: case.median_us for case in cases}
    lookalikes = defaultdict(list)
    for case in cases:
        case.findings = [finding for finding in case.findings if finding.code != _UNEQUAL_WORK]
        if case.median_us and case.params.get("pass") == "forward_backward":
            forward = medians.get(case_key(case.params | {"pass": "forward"}, case.variant))
            case.backward_us = case.median_us - forward if forward else None
        if case.flops and not case.tuning:  # A tuned case has been checked to do the same work.
            shapes = frozenset((row.pass_, row.input, row.weight) for row in case.convs)
            lookalikes[case.params.get("pass"), shapes].append(case)
    for group in lookalikes.values():
        most = max(case.flops or 0 for case in group)
        heaviest = [case for case in group if case.flops == most]
        for case in group:
            if unequal(most, case.flops):
                case.findings.insert(0, _unequal_work(case, heaviest))


def unequal(flops: float | None, other: float | None) -> bool:
    """Returns whether two FLOP counts are both known, and differ by enough to matter."""
    return bool(flops and other and max(flops / other, other / flops) > _EQUAL)


def _unequal_work(case: Case, heaviest: list[Case]) -> Finding:
    def differences(other: Case) -> list[str]:
        values = [f"{k}={v}" for k, v in other.params.items() if case.params.get(k) != v]
        return values if other.variant == case.variant else [other.variant, *values]

    peer = min(heaviest, key=lambda other: len(differences(other)))
    assert peer.flops and case.flops
    return Finding(
        _UNEQUAL_WORK,
        f"With {' '.join(differences(peer))}, the same input and weight shapes take "
        f"{peer.flops / case.flops:.3g}× the arithmetic, so the two times do not compare.",
        None,
        "Give both the same stride, padding and number of calls, or compare TFLOP/s (--by conv).",
    )
