"""The fusion report of each case, side by side."""

from collections.abc import Callable, Sequence

from profiler import units
from profiler.explain.fusion.report import FusionReport, Group, Unfused
from profiler.runs.records import Case
from profiler.views.blocks import Block, Column, Line, Table
from profiler.views.tables import Detail

_ROWS = 3  # A summary has this many rows of each kind for each case.

Row = tuple[str, str, str, str, str]  # The cells are: ops, count, traced, at stake and why.


def fusion_blocks(
    cases: Sequence[Case], name: Callable[[Case], str], detail: Detail, summary: bool
) -> list[Block]:
    """Returns one table for all the cases, followed by what each reason means."""
    most = detail.top and (min(detail.top, _ROWS) if summary else detail.top)
    reports = [(case, case.fusion) for case in cases if case.fusion]
    if summary:  # Everyone knows that eager mode fuses nothing.
        reports = [(c, it) for c, it in reports if it.groups or not _is_eager(it)]
    rows = [
        (name(case) if index == 0 or detail.in_browser else "", *row)
        for case, report in reports
        for index, row in enumerate(_rows(report, most))
    ]
    if not rows:
        return [] if summary else [Line("These cases have no fusion, and no chain to fuse.")]
    names, what, counts, traced, costs, why = zip(*rows, strict=True)
    columns = [
        Column("variant", names, "word"),
        Column("ops", what, "text"),
        Column("count", counts),
    ]
    optional = [
        Column("traced", traced, spare=0 if units.UNKNOWN in counts else 1),
        Column("at stake", costs),
        Column("why", why, "text"),
    ]
    columns += [column for column in optional if any(column.cells)]
    blocks: list[Block] = [Table(columns, "" if detail.in_browser else "Fusion")]
    reasons = {r.code: r.message for _, it in reports for c in it.unfused[:most] for r in c.reasons}
    blocks += [Line(f"{code}: {message}.") for code, message in reasons.items()]
    if alike := [name(case) for case, report in reports if report.agrees and report.groups]:
        blocks.append(Line(f"The trace has the graph's counts in: {', '.join(alike)}."))
    if apart := [name(case) for case, report in reports if report.agrees is False]:
        blocks.append(Line(f"The graph and the trace disagree in: {', '.join(apart)}.", "bad"))
    if most and any(max(len(it.groups), len(it.unfused)) > most for _, it in reports):
        blocks.append(Line("There are more rows. --by fusion --top 0 shows them all."))
    return blocks


def _is_eager(report: FusionReport) -> bool:
    return any(reason.code == "eager" for chain in report.unfused for reason in chain.reasons)


def _rows(report: FusionReport, most: int | None) -> list[Row]:
    return [
        *map(_group, report.groups[:most]),
        *((f"{op} folded away", str(count), "", "", "") for op, count in report.folded.items()),
        *map(_unfused, report.unfused[:most]),
    ]


def _group(group: Group) -> Row:
    counts = units.count(group.in_graph), units.count(group.in_trace)
    return f"{group.ops} fused by {group.by}", *counts, "", ""


def _unfused(chain: Unfused) -> Row:
    more = f" and {len(chain.modules) - 1} more" if len(chain.modules) > 1 else ""
    where = f"\nat {chain.modules[0]}{more}" if chain.modules else ""
    reasons = ", ".join(reason.code for reason in chain.reasons)
    return chain.ops + where, units.count(chain.count), "", units.duration(chain.cost_us), reasons
