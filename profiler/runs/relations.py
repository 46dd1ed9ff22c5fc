"""What holds between cases: a backward pass by difference, and unequal work."""

from collections import defaultdict
from collections.abc import Sequence

from profiler.explain.findings import Finding
from profiler.runs.records import Case, case_key

_UNEQUAL_WORK = "unequal_work"
_EQUAL = 1.02


def relate(cases: Sequence[Case]) -> None:
    """Fill in both. It replaces what an earlier call filled in."""
    medians = {case.key: case.median_us for case in cases}
    lookalikes = defaultdict(list)
    for case in cases:
        case.findings = [finding for finding in case.findings if finding.code != _UNEQUAL_WORK]
        if case.median_us and case.params.get("pass") == "forward_backward":
            forward = medians.get(case_key(case.params | {"pass": "forward"}, case.variant))
            case.backward_us = case.median_us - forward if forward else None
        if case.flops:
            shapes = frozenset((row.pass_, row.input, row.weight) for row in case.convs)
            lookalikes[case.params.get("pass"), shapes].append(case)
    for group in lookalikes.values():
        most = max(case.flops or 0 for case in group)
        heaviest = [case for case in group if case.flops == most]
        for case in group:
            if unequal(most, case.flops):
                case.findings.insert(0, _unequal_work(case, heaviest))


def unequal(flops: float | None, other: float | None) -> bool:
    return bool(flops and other and max(flops / other, other / flops) > _EQUAL)


def _unequal_work(case: Case, heaviest: list[Case]) -> Finding:
    def differences(other: Case) -> list[str]:
        values = [f"{k}={v}" for k, v in other.params.items() if case.params.get(k) != v]
        return [other.variant] * (other.variant != case.variant) + values

    peer = min(heaviest, key=lambda other: len(differences(other)))
    assert peer.flops and case.flops
    return Finding(
        _UNEQUAL_WORK,
        f"With {' '.join(differences(peer))}, the same input and weight shapes take "
        f"{peer.flops / case.flops:.3g}× the arithmetic, so the two times do not compare.",
        None,
        "Give both the same stride, padding and number of calls, or compare TFLOP/s (--by conv).",
    )
