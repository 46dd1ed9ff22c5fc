"""Draws blocks with rich. Everything goes in as `Text`, which is never read as markup."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from profiler.units import printable
from profiler.views.blocks import Alert, Block, Code, Column, Heading, Line, Table, Verdict

_TONES = {"plain": "", "quiet": "dim", "bad": "red"}
_HEAT = (231, 230, 229, 222, 215, 209, 203)  # These terminal colours go from white to red.
_GAP, _LABEL_WIDTH = 2, 7
_ENOUGH_FOR_TEXT = 32
_ARGUMENT = re.compile(r"""(?:--\S+ (?!--)|^\d+ +)?(?:'[^']*'|"[^"]*"|\S)+""")


def draw(blocks: Iterable[Block], console: Console) -> None:
    """Prints the blocks, fitted to the console's width."""
    owner: Block | None = None  # A line belongs to the block above it.
    for block in blocks:
        if not isinstance(block, Line):
            if owner and not isinstance(block, Verdict):
                console.print()
            owner = block
        indent = 0 if isinstance(owner, Heading) else 1
        options = console.options.update_width(max(console.width - indent, 1))
        for line in console.render_lines(_renderable(block, options.max_width), options):
            text = Text.assemble(" " * indent, *((part.text, part.style or "") for part in line))
            text.rstrip()
            console.print(text, soft_wrap=True)
        if isinstance(block, Code):
            for code in printable(block.text).splitlines():
                code = _continued(code, options.max_width) if block.commands else code
                console.print(Text(f" {code}"), soft_wrap=True)
        if isinstance(block, Verdict) and block.command:
            command = _continued(printable(block.command), options.max_width - _LABEL_WIDTH)
            command = command.replace("\\\n", "\\\n    ")
            label = Text(" Next".ljust(_LABEL_WIDTH + 1), "bold cyan")
            console.print(Text.assemble(label, command), soft_wrap=True)


def _continued(command: str, width: int) -> str:
    """Breaks a command between its words, and keeps an option with its value."""
    first, *options = _ARGUMENT.findall(command) or [""]
    lines = [first]
    for option in options:
        if len(f"{lines[-1]} {option} \\") <= width:
            lines[-1] += f" {option}"
        else:
            lines.append(f"      {option}")
    return " \\\n".join(lines)


def _renderable(block: Block, width: int) -> RenderableType:
    match block:
        case Heading(text, detail):
            return Text.assemble((printable(text), "bold"), "  ", printable(detail))
        case Line(text, tone):
            return Text(printable(text), _TONES[tone])
        case Code(_, caption):
            return Text(printable(caption), "bold cyan")
        case Verdict(lines):
            grid = RichTable.grid()
            grid.add_column(width=_LABEL_WIDTH, style="bold cyan", no_wrap=True)
            grid.add_column(overflow="fold")
            for label, text in lines:
                grid.add_row(Text(label), Text(printable(text)))
            return grid
        case Alert():
            return _alert(block)
        case Table(columns, caption):
            title = [Text(printable(caption), "bold cyan")] if caption else []
            columns, notes = _with_footnotes(columns, width)
            return Group(*title, _table(columns, width), *notes)


def _alert(alert: Alert) -> RichTable:
    grid = RichTable.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    title = Text.assemble((printable(alert.code), "bold yellow"), "  ", printable(alert.message))
    grid.add_row(Text("!", "bold yellow"), title)
    grid.add_row(Text("→", "green"), Text(printable(alert.advice)))
    return grid


def _with_footnotes(columns: Sequence[Column], width: int) -> tuple[list[Column], list[Text]]:
    placed: list[Column] = []
    notes: dict[str, str] = {}
    for column in columns:
        if column.kind == "note":
            column = replace(column, kind="text")
            if _least_width([*placed, column]) > width:
                marks = [c and notes.setdefault(c, f"[{len(notes) + 1}]") for c in column.cells]
                column = Column("", marks, "word")
        placed.append(column)
    return placed, [Text(printable(f"{mark} {note}")) for note, mark in notes.items()]


def _table(columns: Sequence[Column], width: int) -> RichTable:
    columns = list(columns)
    while _least_width(columns) > width and (spare := [c for c in columns if c.spare]):
        columns.remove(max(spare, key=lambda column: column.spare))
    fits = _least_width(columns, text=8) <= width
    table = RichTable(box=None, padding=(0, 0, 0, _GAP), pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(
            Text(printable(column.title)),
            justify="right" if column.kind == "number" else "left",
            no_wrap=fits and column.kind != "text",
            overflow="fold",  # A name or a figure that was cut short could pass for another.
            style="cyan" if column.kind == "bar" else "",
        )
    drawn = (starmap(_cell, zip_longest(column.cells, column.heat)) for column in columns)
    for cells in zip(*drawn, strict=True):
        table.add_row(*cells)
    return table


def _cell(text: str, heat: float | None) -> Text:
    first, newline, details = printable(text).partition("\n")
    return Text.assemble(first, (newline + details, "dim"), style=_shade(heat))


def _shade(heat: float | None) -> str:
    return "" if heat is None else f"black on color({_HEAT[round(heat * (len(_HEAT) - 1))]})"


def _least_width(columns: Sequence[Column], text: int = _ENOUGH_FOR_TEXT) -> int:
    total = _GAP * (len(columns) - 1)
    for column in columns:
        lines = [*column.title.split("\n"), *(cell.partition("\n")[0] for cell in column.cells)]
        widest = max(map(cell_len, lines))
        total += min(widest, text) if column.kind == "text" else widest
    return total
