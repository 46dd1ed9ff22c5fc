"""The tables and findings that a run and a trace share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from profiler import units
from profiler.explain.explanation import TimeRow
from profiler.explain.findings import Finding
from profiler.explain.fusion.groups import generated_group
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.ops.matmul_table import MatmulRow
from profiler.explain.ops.onednn import Primitive
from profiler.explain.ops.roofline_table import Rated, RooflineRow
from profiler.explain.tables import KernelRow, OpRow, Row
from profiler.views.blocks import Alert, Block, Code, Column, Line, Table

PAGE_ROWS = 500  # A table in a report has at most this many rows by default.


@dataclass(frozen=True)
class Detail:
    """How much a page shows."""

    top: int | None = None
    full_names: bool = False
    brief: bool = False  # A model's summary keeps to one screen.
    folder: str | None = None  # Suggested commands name the run by this.
    script: str | None = None  # This is a script with its arguments, which no run stores whole.
    in_browser: bool = False  # There, rows can be sorted and a full name fits under its label.


def rows_table(
    rows: Sequence[TimeRow], title: str, detail: Detail, caption: str = ""
) -> list[Block]:
    """Returns a kernel, op, category, conv, matmul or roofline table, and what it leaves out."""
    shown, rest = rows[: detail.top], rows[detail.top or len(rows) :]
    convs = [row for row in shown if isinstance(row, ConvRow)]
    plain = [row for row in shown if isinstance(row, Row)]
    if ops := [row for row in shown if isinstance(row, RooflineRow)]:
        columns = _roofline_columns(ops, detail.full_names)
    elif matmuls := [row for row in shown if isinstance(row, MatmulRow)]:
        columns = _matmul_columns(matmuls)
    else:
        columns = _conv_columns(convs) if convs else _time_columns(plain, title, detail)
    commands = [f"{n:<2} {row.command}" for n, row in enumerate(convs, 1) if row.command]
    if commands:
        columns.insert(0, Column("#", [str(n + 1) for n in range(len(convs))]))
    blocks: list[Block] = [Table(columns, caption, convs=[row.key for row in convs])]
    blocks += left_out(rest)
    if commands:
        blocks.append(Code("\n".join(commands), "To measure a row alone", commands=True))
    return blocks


def left_out(rows: Sequence[TimeRow]) -> list[Block]:
    """Returns a line that sums the rows which a table has no room for, if there are any."""
    total = units.duration(sum(row.total_us for row in rows))
    return [Line(f"{len(rows):,} more, {total} in all. --top 0 shows every row.")] if rows else []


def known_column(title: str, cells: list[str], spare: int = 0) -> list[Column]:
    """Returns the column, unless all its figures are unknown."""
    return [Column(title, cells, spare=spare)] if set(cells) != {units.UNKNOWN} else []


def roofline_cell(row: Rated) -> str:
    """Formats a share of the roofline, and marks one that the cache took past 100%."""
    return ("cached " if row.cached else "") + units.percent(row.roofline_share)


def op_label(name: str) -> str:
    """Shortens an op's name, as in `batch_norm` for `aten::cudnn_batch_norm`."""
    if "fused_" in name and (group := generated_group(name, least=1)):
        return group.ops
    return re.sub(r"^aten::_?((cudnn|miopen|native|mkldnn)_)?", "", name)


def more_rows(count: int) -> list[Block]:
    """Returns a line that says how many rows were left out, if any were."""
    return [Line(f"{count:,} more.")] if count else []


def counters_table(kernels: Sequence[KernelRow], detail: Detail, caption: str) -> list[Block]:
    """Returns the hardware counters of the kernels that have them."""
    rows = [(row, row.counters) for row in kernels if row.counters][: detail.top]
    names = [row.name if detail.full_names else row.label for row, _ in rows]
    counted = [counters for _, counters in rows]
    columns = [
        Column("kernel", names, "text"),
        Column("limit", [it.limit or units.UNKNOWN for it in counted], "word"),
        Column("tensor", [units.percent(it.tensor_pipe) for it in counted]),
        Column("memory", [units.percent(it.memory) for it in counted]),
        Column("instr.", [units.percent(it.instructions) for it in counted]),
        Column("moved", [units.size(it.moved_bytes) for it in counted], spare=1),
        Column("occupancy", [units.percent(it.occupancy) for it in counted], spare=3),
        Column("waves", [units.number(it.waves) for it in counted], spare=2),
    ]
    return [Table(columns, caption)] if rows else []


def primitives_table(primitives: Sequence[Primitive], detail: Detail, caption: str) -> list[Block]:
    """Returns the table of oneDNN's primitives."""
    rows = primitives[: detail.top]
    columns = [
        Column("oneDNN primitive", ["+".join([p.name, *p.post_ops]) for p in rows], "word"),
        Column("implementation", [p.implementation for p in rows], "text"),
        Column("formats", [p.formats for p in rows], "text"),
        Column("problem", [p.problem for p in rows], "text", spare=1),
        Column("calls", [units.count(p.calls) for p in rows]),
        Column("CPU time", [units.duration(p.total_us) for p in rows]),
    ]
    return [Table(columns, caption), *more_rows(len(primitives) - len(rows))] if rows else []


def alert(finding: Finding, before: str = "", after: str = "") -> Alert:
    """Returns a finding as a block, with any text to put before and after its message."""
    amount = units.duration(finding.cost_us) + (" a step" if finding.per_step else "")
    cost = "" if finding.cost_us is None else f" At stake: {amount}."
    return Alert(finding.code, f"{before}{finding.message}{cost}{after}", finding.advice)


def _time_columns(rows: list[Row], title: str, detail: Detail) -> list[Column]:
    def name(row: Row) -> str:
        label = row.label if isinstance(row, KernelRow) and not detail.full_names else row.name
        return f"{label}\n{row.name}" if detail.in_browser and label != row.name else label

    kernels = [row for row in rows if isinstance(row, KernelRow)]
    ops = [row for row in rows if isinstance(row, OpRow) and row.device_events]
    columns = [Column(title, [*map(name, rows)], "text")]
    if title == "kernel":
        columns += [
            Column("from", [row.library or units.UNKNOWN for row in kernels], "word"),
            Column("role", [row.role or units.UNKNOWN for row in kernels], "word", spare=3),
            Column("tensor cores", [_yes(row.tensor_cores) for row in kernels], "word", spare=4),
        ]
    columns.append(Column("calls", [units.count(row.calls) for row in rows]))
    if ops:
        columns.append(Column("kernels", [units.count(row.device_events) for row in ops], spare=2))
    return [
        *columns,
        Column("median", [units.duration(row.median_us) for row in rows]),
        Column("total", [units.duration(row.total_us) for row in rows]),
        Column("share", [units.percent(row.share) for row in rows]),
        Column("", [units.bar(row.share) for row in rows], "bar", spare=1),
    ]


def _conv_columns(rows: list[ConvRow]) -> list[Column]:
    return [
        Column("input ∗ weight", [_describe(row) for row in rows], "text"),
        Column("calls", [units.count(row.calls) for row in rows]),
        Column("per call", [units.duration(row.total_us / row.calls) for row in rows], spare=2),
        Column("total", [units.duration(row.total_us) for row in rows]),
        *known_column("maths", [units.duration(row.maths_us) for row in rows], 3),
        *known_column("helpers", [units.duration(row.helper_us) for row in rows]),
        *known_column("GFLOP", [units.number(row.flops and row.flops / 1e9) for row in rows], 4),
        *known_column("moved", [units.size(row.least_bytes) for row in rows], 5),
        *known_column("workspace", [units.size(row.workspace_bytes) for row in rows], 3),
        *known_column("TFLOP/s", [units.number(row.tflops) for row in rows], 1),
        *known_column("GB/s", [units.number(row.gbps) for row in rows], 3),
        *known_column("roofline", [*map(roofline_cell, rows)]),
    ]


def _matmul_columns(rows: list[MatmulRow]) -> list[Column]:
    def describe(row: MatmulRow) -> str:
        shapes = (" @ " if row.kind == "matmul" else ", ").join(map(units.shape, row.operands))
        name = row.op if row.kind == "matmul" else row.kind
        details = ", ".join(
            filter(None, [name, "causal" if row.causal else "", row.pass_, row.dtype])
        )
        return f"{shapes or 'shapes unknown'}\n{details}"

    return [
        Column("operands", [*map(describe, rows)], "text"),
        Column("calls", [units.count(row.calls) for row in rows]),
        Column("per call", [units.duration(row.total_us / row.calls) for row in rows], spare=2),
        Column("total", [units.duration(row.total_us) for row in rows]),
        Column("GFLOP", [units.number(row.flops and row.flops / 1e9) for row in rows], spare=1),
        Column("TFLOP/s", [units.number(row.tflops) for row in rows]),
        *known_column("roofline", [*map(roofline_cell, rows)]),
    ]


def _roofline_columns(rows: list[RooflineRow], full_names: bool) -> list[Column]:
    return [
        Column("op", [row.name if full_names else op_label(row.name) for row in rows], "text"),
        Column("calls", [units.count(row.calls) for row in rows], spare=2),
        Column("total", [units.duration(row.total_us) for row in rows]),
        Column("share", [units.percent(row.share) for row in rows]),
        *known_column("GFLOP", [units.number(row.flops and row.flops / 1e9) for row in rows], 3),
        *known_column("moved", [units.size(row.least_bytes) for row in rows], 1),
        *known_column("at the limit", [units.duration(row.least_us) for row in rows]),
        *known_column("roofline", [*map(roofline_cell, rows)]),
    ]


def _describe(row: ConvRow) -> str:
    shapes = row.shapes or "shapes unknown"
    words = [row.pass_, "transposed" if row.transposed else ""]
    if row.gradients and len(row.gradients) == 1:
        words[0] += f" ({row.gradients[0]} only)"
    for name, sizes, usual in [
        ("stride", row.stride, 1),
        ("pad", row.padding, 0),
        ("dilation", row.dilation, 1),
        ("groups", (row.groups or 1,), 1),
    ]:
        if sizes and set(sizes) != {usual}:
            words.append(f"{name} {units.shape(sizes[: 1 if len(set(sizes)) == 1 else None])}")
    extras = ["+bias" if row.bias else "", row.fused and f"+{row.fused}"]
    details = [*words, *extras, row.dtype, row.layout, row.algorithm]
    return f"{shapes}\n{', '.join(filter(None, details))}"


def _yes(value: bool | None) -> str:
    return {True: "yes", False: "no", None: ""}[value]
