"""Matches the cases of two results, and judges each pair."""

from statistics import geometric_mean
from typing import Literal

import msgspec

from profiler.errors import InputError
from profiler.runs.compare.inputs import Results, as_trace
from profiler.runs.compare.trace_cases import WHOLE_STEP
from profiler.runs.neighbours import kernel_swap
from profiler.runs.records import Case, Params, Value
from profiler.runs.relations import unequal
from profiler.version import FORMAT_VERSION

# The least change that earns a verdict. A spread within one process says nothing of the next one.
_MIN_CHANGE, _MIN_CHANGE_WITHOUT_SPREAD = 0.02, 0.05
# How much slower the host can be in one process than in another, for the same code.
_HOST_DRIFT = 0.6


class KernelDelta(msgspec.Struct):
    """One kernel's time on each side."""

    name: str
    label: str
    a_us: float
    b_us: float


class Pair(msgspec.Struct, kw_only=True):
    """A case that both sides measured."""

    params: Params
    variant: str
    a_us: float
    b_us: float
    ratio: float
    noise: float | None  # This is a share of the faster time.
    verdict: Literal["faster", "slower", "same"]
    fails: bool
    cause: str | None
    kernels: list[KernelDelta]  # These ran on one side only, or moved by more than the noise.
    unequal_work: bool


class Unmatched(msgspec.Struct, kw_only=True):
    """A case that only one side measured."""

    params: Params
    variant: str
    only_in: Literal["a", "b"]
    reason: str | None  # If the other side tried this case, this is why it has no time.
    fails: bool


class Difference(msgspec.Struct):
    """A fact of the environment that differs between the sides."""

    key: str
    a: Value
    b: Value


class Side(msgspec.Struct):
    """Where one side came from."""

    path: str
    kind: str


class Comparison(msgspec.Struct, kw_only=True):
    """The JSON document of `fuseprof compare`."""

    format_version: int = FORMAT_VERSION
    a: Side
    b: Side
    geomean_ratio: float
    fail_above: float | None
    failed: bool
    rows: list[Pair]
    unmatched: list[Unmatched]
    environment_differences: list[Difference]
    notes: list[str]


def compare_results(a: Results, b: Results, fail_above: float | None = None) -> Comparison:
    """Compares B with A, as ratios of B ÷ A. `fail_above` is a percentage."""
    if "trace" in (a.kind, b.kind):
        a, b = as_trace(a), as_trace(b)
    limit = None if fail_above is None else fail_above / 100
    theirs = {case.key: case for case in b.cases if case.median_us}
    rows = [_pair(c, theirs[c.key], limit) for c in a.cases if c.median_us and c.key in theirs]
    ratios = [row.ratio for row in rows if a.kind != "trace" or row.params != WHOLE_STEP]
    if not ratios:
        raise InputError(f"{a.path} and {b.path} have no measured case in common. {_why(a, b)}")
    unmatched = _unmatched(a, b, "a", gated=limit is not None) + _unmatched(b, a, "b", gated=False)
    return Comparison(
        a=Side(a.path, a.kind),
        b=Side(b.path, b.kind),
        geomean_ratio=geometric_mean(ratios),
        fail_above=fail_above,
        failed=any(row.fails for row in rows) or any(case.fails for case in unmatched),
        rows=rows,
        unmatched=unmatched,
        environment_differences=[
            Difference(key, ours, other)
            for key, ours in a.facts.items()
            if ours is not None and (other := b.facts.get(key)) is not None and other != ours
        ],
        notes=[note for side in (a, b) for note in _notes(side)],
    )


def _pair(a: Case, b: Case, limit: float | None) -> Pair:
    assert a.median_us and b.median_us
    ratio, noise = b.median_us / a.median_us, _noise(a, b)
    least = _MIN_CHANGE_WITHOUT_SPREAD if a.iqr_us is b.iqr_us is None else _MIN_CHANGE
    band = max(noise or 0, least if limit is None else min(least, limit))
    moved = max(ratio, 1 / ratio) - 1 > band
    kernels = _kernel_deltas(a, b, band)
    return Pair(
        params=a.params,
        variant=a.variant,
        a_us=a.median_us,
        b_us=b.median_us,
        ratio=ratio,
        noise=noise,
        verdict="same" if not moved else "slower" if ratio > 1 else "faster",
        fails=limit is not None and ratio - 1 > max(limit, noise or 0),
        cause=_cause(a, b, kernels) if moved else None,
        kernels=kernels,
        unequal_work=unequal(a.flops, b.flops),
    )


def _noise(a: Case, b: Case) -> float | None:
    """The two IQRs, and what a slower host could add where it is close to being the limit."""
    fast, slow = sorted((a, b), key=lambda case: case.median_us or 0)
    assert fast.median_us and slow.median_us
    parts = [case.iqr_us for case in (a, b) if case.iqr_us is not None]
    if fast.host_us and fast.device_time_us and slow.device_time_us and a.launches == b.launches:
        more_idle = (slow.median_us - slow.device_time_us) - (fast.median_us - fast.device_time_us)
        reach = min(fast.host_us, fast.median_us) * (1 + _HOST_DRIFT) - fast.median_us
        if (drift := min(more_idle, reach)) > 0:
            parts.append(drift)
    return sum(parts) / fast.median_us if parts else None


def _kernel_deltas(a: Case, b: Case, band: float) -> list[KernelDelta]:
    if not (a.kernels and b.kernels):
        return []
    ours, theirs = ({row.name: row.total_us for row in case.kernels} for case in (a, b))
    labels = {row.name: row.label for row in a.kernels + b.kernels}
    deltas = [
        KernelDelta(n, label, ours.get(n, 0), theirs.get(n, 0)) for n, label in labels.items()
    ]
    moved = [d for d in deltas if abs(d.b_us - d.a_us) > band * min(d.a_us, d.b_us)]
    return sorted(moved, key=lambda delta: -abs(delta.b_us - delta.a_us))


def _cause(a: Case, b: Case, deltas: list[KernelDelta]) -> str | None:
    if not (a.kernels and b.kernels and a.median_us and b.median_us):
        return None
    change = b.median_us - a.median_us
    if (
        a.device_time_us
        and b.device_time_us
        and (b.device_time_us - a.device_time_us) / change < 0.5
    ):
        if a.launches == b.launches:
            return "mostly host time"
        return f"mostly host time, with {a.launches:g} → {b.launches:g} kernels"
    swap = kernel_swap(a, b)
    top = next((delta for delta in deltas if (delta.b_us - delta.a_us) * change > 0), None)
    if swap and not (top and top.name not in a.main_kernels | b.main_kernels):
        return " → ".join(swap)
    if not top:
        return "no kernel moved with it"
    before, after = (sum(row.calls for row in c.kernels if row.name == top.name) for c in (a, b))
    if not (before and after):
        return f"{top.label} is {'new' if after else 'gone'}"
    if before != after:
        return f"{top.label}: {before:g} → {after:g} calls"
    return f"{top.label} takes {top.b_us / top.a_us:.2f}×" if top.a_us else top.label


def _unmatched(
    one: Results, other: Results, side: Literal["a", "b"], gated: bool
) -> list[Unmatched]:
    """A case that ran in A and fails in B fails the gate."""
    tried = {case.key: case for case in other.cases}
    return [
        Unmatched(
            params=case.params,
            variant=case.variant,
            only_in=side,
            reason=f"{twin.status}: {twin.reason}" if twin else None,
            fails=bool(gated and twin and twin.status == "failed"),
        )
        for case in one.cases
        if case.median_us and not ((twin := tried.get(case.key)) and twin.median_us)
    ]


def _notes(side: Results) -> list[str]:
    notes = []
    if side.missing:
        notes.append(f"{side.path} was interrupted, and lacks {side.missing} cases.")
    if side.kind == "run" and side.facts["device"] == "cpu":
        notes.append(f"{side.path} has CPU times.")
    return notes


def _why(a: Results, b: Results) -> str:
    if a.kind == "trace":
        return "Traces match by their convolutions and ops."
    sides = [
        [case.params | {"variant": case.variant} for case in side.cases if case.median_us]
        for side in (a, b)
    ]
    if not all(sides):
        return "One of them has no measured case at all."
    if sides[0][0].keys() != sides[1][0].keys():
        return f"The parameters of {a.facts['scenario']} are not those of {b.facts['scenario']}."
    apart = []
    for key in sides[0][0]:
        ours, theirs = (dict.fromkeys(str(point.get(key)) for point in side) for side in sides)
        if not ours.keys() & theirs.keys():
            apart.append(f"{key} is {','.join([*ours][:4])} against {','.join([*theirs][:4])}")
    differences = f": {'; '.join(apart)}" if apart else ""
    return f"Cases match by parameters and variant{differences}."
