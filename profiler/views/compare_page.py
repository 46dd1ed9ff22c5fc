"""The page for a comparison: the verdict first, then the cases that moved most."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import log
from pathlib import PurePath

from msgspec.structs import replace

from profiler import units
from profiler.explain.kernels.names import decode_kernel
from profiler.runs.compare.records import NO_MEMORY, Comparison, Pair, Unmatched
from profiler.runs.compare.trace_totals import WHOLE
from profiler.runs.records import Params
from profiler.runs.selection import varying
from profiler.views.blocks import Alert, Block, Column, Heading, Line, Table
from profiler.views.run_remarks import warning_kind
from profiler.views.tables import Detail, more_rows

CANNOT_TELL = "cannot tell"
_ORDER = {"slower": 0, "faster": 1, "same": 3, CANNOT_TELL: 2}
_MAX_NAMED, _MAX_DOUBTED = 3, 50


def compare_page(result: Comparison, detail: Detail, with_warnings: bool = True) -> list[Block]:
    """Returns the blocks of the page. The command line prints the warnings apart."""
    if any(PurePath(side.path).is_absolute() for side in (result.a, result.b)):
        result = without_folders(result)
    rows, traces = result.rows, result.a.kind == "trace"
    counts = Counter(map(shown_verdict, rows))
    verdicts = ", ".join(f"{counts[v]} {v}" for v in _ORDER if counts[v] or v != CANNOT_TELL)
    points = [*map(_point, rows), *map(_point, result.unmatched)]
    axes = varying(points)
    fixed = {key: value for key, value in points[0].items() if key not in axes}
    blocks: list[Block] = [
        Heading(f"B ÷ A = {result.geomean_ratio:.4f}", f"geometric mean; {verdicts}"),
        Line(f"A: {result.a.path} ({result.a.kind})", "plain"),
        Line(f"B: {result.b.path} ({result.b.kind})", "plain"),
    ]
    if fixed and not traces:
        blocks.append(Line(units.assignments(fixed)))
    blocks += map(Line, [_environment(result), *result.notes])
    ranked = sorted(
        rows,
        key=lambda r: (
            not (r.fails or r.fails_memory),
            _ORDER[shown_verdict(r)],
            -abs(log(r.ratio)),
        ),
    )
    shown = ranked[: detail.top]
    blocks.append(_table(shown, None if traces else varying([*map(_point, rows)]), detail))
    if len(shown) < len(rows):
        blocks.append(Line(f"{len(rows) - len(shown):,} more. --top 0 shows every row."))
    if any(row.noise is None for row in shown):
        blocks.append(Line("Where the noise is unknown, so is whether a change is real."))
    blocks += _unmatched(result.unmatched, axes, detail)
    if count := sum(row.unequal_work for row in rows):
        message = f"In {count} of {len(rows)} cases, A's and B's convolutions differ in arithmetic."
        blocks.append(Alert("unequal_work", message, "Check whether the scenario itself changed."))
    return blocks + [Line(text) for text in comparison_warnings(result) if with_warnings]


def without_folders(result: Comparison) -> Comparison:
    """Names each side by as little of its path as tells them apart, since pages are passed on."""
    paths = [PurePath(side.path) for side in (result.a, result.b)]
    parts = [[it for it in path.parts if it not in (path.anchor, "..")] or ["."] for path in paths]
    pairs = enumerate(zip(*map(reversed, parts), strict=False), 1)
    kept = next((count for count, (ours, theirs) in pairs if ours != theirs), 1)
    # Where they differ only far up, what lies between is left out too.
    a, b = ("/".join(it[-kept:] if kept < 3 else [it[-kept], "…", it[-1]]) for it in parts)
    return replace(result, a=replace(result.a, path=a), b=replace(result.b, path=b))


def comparison_warnings(result: Comparison) -> list[str]:
    """Lists what the verdicts assume, each side's own warnings, and the inconclusive rows."""
    axes = varying([*map(_point, result.rows)]) or ["variant"]

    def names(rows: list[Pair], most: int) -> str:
        named = [_name(row, axes, Detail()) for row in rows[:most]]
        return "; ".join(named) + (f"; and {len(rows) - most} more" if rows[most:] else "")

    own, doubts = defaultdict(list), defaultdict(list)
    for row in result.rows:
        for side, warnings in (("A", row.a_warnings), ("B", row.b_warnings)):
            for warning in warnings:
                own[side, warning_kind(warning)].append((warning, row))
        if row.doubt:
            doubts[row.doubt].append(row)
    lines = list(result.warnings)
    for (side, _), [(warning, row), *rest] in sorted(own.items(), key=lambda item: item[0][0]):
        more = f" and {len(rest)} more" if rest else ""
        lines.append(f"In {side}, {names([row], 1)}{more}: {warning}")
    return lines + [
        f"Cannot tell for {names(rows, _MAX_DOUBTED)}: {doubt}."
        + " Measure again on a quieter machine, or with more --processes." * (doubt != NO_MEMORY)
        for doubt, rows in doubts.items()
    ]


def moved_kernels(result: Comparison, detail: Detail) -> list[Block]:
    """Lists the kernels of the cases whose time changed, the largest change first."""
    axes, traces = varying([*map(_point, result.rows)]), result.a.kind == "trace"
    moved = [(row, it) for row in result.rows if row.verdict != "same" for it in row.kernels]
    shown = sorted(moved, key=lambda pair: -abs(pair[1].b_us - pair[1].a_us))[: detail.top]
    cases = [_name(row, axes, detail) for row, _ in shown]
    title = "one call of" if traces else "case"
    columns = [Column(title, cases, "text")] if axes or traces else []
    columns += [
        Column("kernel", [f"{it.label}\n{it.name}" for _, it in shown], "text"),
        Column("A", [units.duration(it.a_us) for _, it in shown]),
        Column("B", [units.duration(it.b_us) for _, it in shown]),
        Column("B − A", [units.duration(it.b_us - it.a_us) for _, it in shown]),
    ]
    return [Table(columns), *more_rows(len(moved) - len(shown))] if shown else []


def gate_message(result: Comparison) -> str:
    """Says in one sentence why the gate passes or fails."""
    rows, broken, parts = result.rows, sum(case.fails for case in result.unmatched), []

    def some(count: int, one: str, several: str) -> str:
        return f"{count or 'none'} of {len(rows)} cases {one if count < 2 else several}"

    if result.fail_above is not None:
        slower = some(sum(row.fails and row.conclusive for row in rows), "is", "are")
        parts.append(f"{slower} slower by more than {result.fail_above:g}% and the noise")
    if result.fail_memory_above is not None:
        larger = some(sum(row.fails_memory for row in rows), "needs", "need")
        parts.append(f"{larger} over {result.fail_memory_above:g}% more memory")
    if broken:
        parts.append(f"{broken} that ran in A failed in B")
    if doubted := sum(not row.conclusive for row in result.rows):
        parts.append(f"for {doubted} it cannot tell")
    why = ", and ".join(parts) or "every case is conclusive"
    return f"The gate {'fails' if result.failed else 'passes'}: {why}."


def _environment(result: Comparison) -> str:
    changes = [f"{d.key} {d.a} → {d.b}" for d in result.environment_differences]
    if changes:
        return f"What differs: {' · '.join(changes)}"
    if result.a.kind == result.b.kind == "run":
        return "The card, versions and flags are the same."
    return "No difference in the environment is known; only a run records all of it."


def _table(rows: list[Pair], axes: list[str] | None, detail: Detail) -> Table:
    """Lists the pairs. `axes` is None if they come from traces."""
    if axes is None:
        columns = [Column("one call of", [_work(row, detail) for row in rows], "text")]
    else:
        columns = [Column(a, [str(_point(row).get(a)) for row in rows], "word") for a in axes]
    columns += [
        Column("A", [units.duration(row.a_us) for row in rows], spare=1),
        Column("B", [units.duration(row.b_us) for row in rows]),
        Column("B ÷ A", [f"{row.ratio:.3f}" for row in rows]),
        Column("noise", [units.percent(row.noise) for row in rows], spare=2),
        Column(
            "verdict",
            [shown_verdict(row) + "!" * row.fails for row in rows],
            "word",
        ),
    ]
    if any(row.memory_ratio for row in rows):
        columns.append(Column("peak memory", [*map(_memory, rows)], "word"))
    if any(causes := ["; ".join(filter(None, [row.more_work, row.cause])) for row in rows]):
        columns.append(Column("what changed", causes, "note"))
    return Table(columns)


def _memory(row: Pair) -> str:
    if not row.memory_ratio:
        return units.UNKNOWN
    change = "" if row.a_peak_bytes == row.b_peak_bytes else f" ({row.memory_ratio - 1:+.1%})"
    return units.size(row.b_peak_bytes) + change + "!" * row.fails_memory


def _work(row: Pair | Unmatched, detail: Detail) -> str:
    params = {key: str(value) for key, value in row.params.items()}
    if "kernel" in params and not detail.full_names:
        return decode_kernel(params["kernel"]).label
    return f"the whole {params[WHOLE]}" if WHOLE in params else ", ".join(params.values())


def _unmatched(cases: Sequence[Unmatched], axes: list[str], detail: Detail) -> list[Block]:
    groups = defaultdict(list)
    for case in sorted(cases, key=lambda case: not case.fails):
        groups[case.only_in, case.reason, case.fails].append(_name(case, axes, detail))
    lines: list[Block] = []
    for (side, reason, fails), names in groups.items():
        named = names[: detail.top and _MAX_NAMED]
        more = f"; and {len(names) - len(named)} more" if len(named) < len(names) else ""
        why = f" In the other, {reason}." if reason else ""
        text = f"Only in {side.upper()} ({len(names)}): {'; '.join(named)}{more}.{why}"
        lines.append(Line(text, "bad" if fails else "plain"))
    return lines


def row_name(row: Pair) -> str:
    """Names a row by all of its parameters or, if it is from a trace, by its work."""
    return f"{row.variant} {units.assignments(row.params)}" if row.variant else _work(row, Detail())


def _name(row: Pair | Unmatched, axes: list[str], detail: Detail) -> str:
    values = {key: value for key, value in _point(row).items() if key in axes}
    return units.assignments(values) if row.variant else _work(row, detail)


def shown_verdict(row: Pair) -> str:
    """Returns the row's verdict, or "cannot tell" if it is not conclusive."""
    return row.verdict if row.conclusive else CANNOT_TELL


def _point(row: Pair | Unmatched) -> Params:
    return row.params | {"variant": row.variant}
