"""Memory on a page: one line for a verdict, the parts, and who allocated them."""

from collections.abc import Sequence

from profiler import units
from profiler.explain.memory.records import Memory, MemoryRow
from profiler.views.blocks import Block, Column, Line, Table
from profiler.views.tables import Detail, known_column, op_label
from profiler.views.verdict import Lines, share_lines


def memory_lines(memory: Memory | None) -> Lines:
    """Returns the verdict's line: the peak, and its largest parts."""
    if not (memory and memory.peak_bytes):
        return []
    return share_lines("Memory", memory.parts, f"{units.size(memory.peak_bytes)} at the peak: ")


def parts_blocks(memory: Memory, caption: str = "") -> list[Block]:
    """Returns the table of the parts, with the reserve and the growth."""
    names = [*memory.parts | memory.largest_parts]
    sizes = [memory.parts.get(name, 0) for name in names]
    shares = [size / (memory.peak_bytes or 1) for size in sizes]
    largest = [memory.largest_parts.get(name) for name in names]
    title = f"The peak on {memory.device}: {units.size(memory.peak_bytes)} allocated"
    if memory.reserved_bytes:
        title += f", {units.size(memory.reserved_bytes)} reserved"
    columns = [
        Column("part", names, "word"),
        Column("at the peak", [*map(units.size, sizes)]),
        Column("share", [*map(units.percent, shares)]),
        Column("", [*map(units.bar, shares)], "bar", spare=1),
        *known_column("at its largest", [*map(units.size, largest)]),
    ]
    growth = memory.growth_bytes_per_step
    notes = [f"It grows by {units.size(growth)} a step." if growth else "It does not grow."]
    notes = [*(notes if growth is not None else []), *memory.notes]
    table = Table(columns, f"{caption}. {title}" if caption else title)
    return [table, Line(" ".join(notes))] if notes else [table]


def owner_blocks(rows: Sequence[MemoryRow], detail: Detail) -> list[Block]:
    """Returns the table of the modules and ops that allocated what is alive at the peak."""
    shown, rest = rows[: detail.top], rows[detail.top or len(rows) :]

    def op(row: MemoryRow) -> str:
        name = row.op or units.UNKNOWN
        return (name if detail.full_names else op_label(name)) + ", workspace" * row.is_workspace

    columns = [
        Column("module", [row.name for row in shown], "text"),
        Column("op", [*map(op, shown)], "text"),
        Column("part", [row.part for row in shown], "word"),
        Column("allocations", [units.count(row.allocations) for row in shown], spare=1),
        Column("size", [units.size(row.size_bytes) for row in shown]),
        Column("share", [units.percent(row.share) for row in shown]),
    ]
    total = units.size(sum(row.size_bytes for row in rest))
    more = [Line(f"{len(rest):,} more, {total} in all. --top 0 shows every row.")] if rest else []
    return [Table(columns, "Who allocated what is alive at the peak"), *more] if shown else []
