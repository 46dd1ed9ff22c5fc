"""The module table: a tree of the costliest modules, or a list of classes."""

from collections.abc import Sequence

from profiler import units
from profiler.explain.attribution.module_tree import tree
from profiler.explain.attribution.modules import ModuleRow
from profiler.explain.attribution.owners import ROOT
from profiler.explain.kernels.names import decode_kernel
from profiler.views.blocks import Block, Column, Table
from profiler.views.tables import Detail, known_column, left_out, roofline_cell

_WHOLE = 0.999


def module_tree(rows: Sequence[ModuleRow], detail: Detail, caption: str = "") -> list[Block]:
    """Returns the modules with the most time of their own, each under its parents."""
    shown = rows[: detail.top]
    # After a filter, a parent's sum would lack the modules that it left out.
    if sum(row.share for row in rows) < _WHOLE or not any("." in row.name for row in shown):
        return module_list(rows, "module", detail, caption)
    nodes, own_us = tree(rows, shown), {row.name: row.total_us for row in rows}
    # A table that can be sorted or copied needs whole paths.
    flat = detail.in_browser or detail.full_names
    names = [_with_class(it.name if flat else _branch(it.name), it.type) for it in nodes]
    total, *others = _figures(nodes)
    own = Column("own", [units.duration(own_us.get(node.name)) for node in nodes])
    listed = {row.name: row for row in shown}
    causes = _causes([listed.get(node.name) for node in nodes], detail)
    columns = [Column("module", names, "text"), total, own, *others, *causes]
    table = Table(columns, caption, modules=[node.name for node in nodes])
    return [table, *left_out(rows[len(shown) :])]


def module_list(
    rows: Sequence[ModuleRow], title: str, detail: Detail, caption: str = ""
) -> list[Block]:
    """Returns the costliest modules or classes, each with its own time."""
    shown = rows[: detail.top]
    names = Column(title, [_with_class(row.name, row.type) for row in shown], "text")
    if detail.brief:
        return [Table([names, *_figures(shown)], caption)]
    paths = [row.name for row in shown] if title == "module" else []
    table = Table([names, *_figures(shown), *_causes(shown, detail)], caption, modules=paths)
    return [table, *left_out(rows[len(shown) :])]


def _branch(path: str) -> str:
    return "· " * path.count(".") + path.rpartition(".")[2]


def _with_class(name: str, kind: str | None) -> str:
    """Under `with_stack=True`, a module's name has its class already."""
    return (
        name if kind in (None, name) or name == ROOT or f"{kind}_" in name else f"{name} ({kind})"
    )


def _causes(rows: Sequence[ModuleRow | None], detail: Detail) -> list[Column]:
    kernels = [(row.main_kernel or "") if row else "" for row in rows]
    if not detail.full_names:
        kernels = [name and decode_kernel(name).label for name in kernels]
    columns = [
        Column("findings", [", ".join(row.findings) if row else "" for row in rows], "text"),
        Column("main kernel", kernels, "text", spare=3),
    ]
    return [column for column in columns if any(column.cells)]


def _figures(rows: Sequence[ModuleRow]) -> list[Column]:
    return [
        Column("total", [units.duration(row.total_us) for row in rows]),
        *known_column("backward", [units.duration(row.backward_us or None) for row in rows], 2),
        Column("share", [units.percent(row.share) for row in rows]),
        *known_column("kernels", [units.count(row.device_events or None) for row in rows], 4),
        *known_column("roofline", [*map(roofline_cell, rows)], 1),
    ]
