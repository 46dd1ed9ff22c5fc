"""Matches the cases of two results, and has each pair judged."""

from dataclasses import replace
from statistics import geometric_mean
from typing import Literal

import msgspec

from profiler.errors import InputError
from profiler.runs.compare.gate import judge
from profiler.runs.compare.inputs import Results, as_trace
from profiler.runs.compare.noise import repeated
from profiler.runs.compare.records import (
    NO_MEMORY,
    Comparison,
    Difference,
    Gate,
    Pair,
    Side,
    Unmatched,
)
from profiler.runs.compare.trace_totals import WHOLE, with_whole_rows


def compare_results(a: Results, b: Results, gate: Gate) -> Comparison:
    """Compares B with A, as ratios of B ÷ A."""
    if "trace" in (a.kind, b.kind):
        a, b = as_trace(a), as_trace(b)
    assumptions: list[str] = []
    if a.kind == "trace":
        a, b, assumptions = with_whole_rows(a, b)
    b, renamed = _under_the_same_name(a, b)
    theirs = {case.key: case for case in b.cases if case.median_us}
    rows = [judge(c, theirs[c.key], gate) for c in a.cases if c.median_us and c.key in theirs]
    ratios = [row.ratio for row in rows if a.kind != "trace" or WHOLE not in row.params]
    if not ratios:
        raise InputError(f"{a.path} and {b.path} have no measured case in common. {_why(a, b)}")
    if gate.fail_memory_above is not None:
        _doubt_unknown_memory([it for it in rows if a.kind != "trace" or WHOLE in it.params], gate)
    unmatched = _unmatched(a, b, "a", gated=gate.is_on) + _unmatched(b, a, "b", gated=False)
    return Comparison(
        a=Side(a.path, a.kind),
        b=Side(b.path, b.kind),
        geomean_ratio=geometric_mean(ratios),
        fail_above=gate.fail_above,
        fail_memory_above=gate.fail_memory_above,
        strict=gate.strict,
        failed=any(row.fails or row.fails_memory for row in rows)
        or any(case.fails for case in unmatched),
        rows=rows,
        unmatched=unmatched,
        environment_differences=[
            Difference(key, ours, other)
            for key, ours in a.facts.items()
            if ours is not None and (other := b.facts.get(key)) is not None and other != ours
        ],
        notes=[*renamed, *_notes(a, "A"), *_notes(b, "B")],
        warnings=assumptions + _one_process_warnings(a, b),
    )


def _doubt_unknown_memory(rows: list[Pair], gate: Gate) -> None:
    if not any(row.memory_ratio for row in rows):
        raise InputError(
            "--fail-memory-above needs both sides' peak memory. Measure them again, or record "
            "traces with profile_memory=True."
        )
    for row in rows:
        if not (row.memory_ratio or row.fails or row.doubt):
            row.conclusive, row.doubt, row.fails = False, NO_MEMORY, gate.strict


def _under_the_same_name(a: Results, b: Results) -> tuple[Results, list[str]]:
    """If each side measures one model, B's takes the name of A's, so that their cases match."""
    ours, theirs = ({case.params.get("model") for case in side.cases} for side in (a, b))
    if len(ours) != 1 or len(theirs) != 1 or ours == theirs or None in ours | theirs:
        return b, []
    name, other = str(ours.pop()), theirs.pop()
    cases = [msgspec.structs.replace(it, params=it.params | {"model": name}) for it in b.cases]
    return replace(b, cases=cases), [f"The model is {name} in A, and {other} in B."]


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


def _notes(side: Results, name: str) -> list[str]:
    notes = []
    if side.missing:
        notes.append(f"{name} was interrupted, and lacks {side.missing} cases.")
    if side.kind == "run" and side.facts["device"] == "cpu":
        notes.append(f"{name} has CPU times.")
    return notes


def _one_process_warnings(a: Results, b: Results) -> list[str]:
    lacking = [
        label
        for label, side in (("A", a), ("B", b))
        if not all(repeated(case) for case in side.cases if case.median_us)
    ]
    if not lacking:
        return []
    remedy = " To know, measure with --processes 3." if a.kind != "trace" else ""
    if any(case.breakdown for case in a.cases):
        remedy = " To know, run each side again, and compare it with itself."
    verb = "have" if len(lacking) > 1 else "has"
    return [
        f"{' and '.join(lacking)} {verb} times from one process only, so a change may be just "
        f"the difference between two processes.{remedy}"
    ]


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
