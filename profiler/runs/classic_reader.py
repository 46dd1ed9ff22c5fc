"""Reads a classic table as people save them: CSV in any dialect, or Markdown."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from profiler.errors import InputError
from profiler.runs.classic import LAYOUTS, Cells, Layout, row_cases
from profiler.runs.records import Case, Key, cudnn_version

_DELIMITERS = ",;\t| "
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]{1,3})?")
_GROUPED = re.compile(
    r"[0-9]{1,3}(?P<group>[.,' \u00a0\u202f])[0-9]{3}((?P=group)[0-9]{3})*[.,][0-9]+"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUTH = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Table:
    """The cases that were read from a classic table."""

    scenario: str
    cases: list[Case]
    cudnn: str | None


@dataclass(frozen=True)
class _Header:
    layout: Layout
    delimiter: str
    columns: list[str | None]  # A column that the layout does not have is None.


def read_table(text: str) -> Table:
    """Parses a table. Its InputError names the line at fault, and the caller adds the file."""
    cases: dict[Key, tuple[int, Case]] = {}
    versions, scenario = set(), ""
    for number, header, row in _rows(text):
        try:
            cells = _figures(header, row)
            found = row_cases(header.layout, cells)
        except ValueError as error:
            raise InputError(f"line {number}: {error}. Mend or remove that line.") from None
        scenario = header.layout.scenario
        versions.add(cells.get("cudnn"))
        for case in found:
            earlier, same = cases.setdefault(case.key, (number, case))
            if same != case:
                raise InputError(
                    f"lines {earlier} and {number} give two times for one case. Keep one result "
                    "in a file."
                )
    if not cases:
        raise InputError("it has a classic header and no rows. Save the table again.")
    cudnn = ", ".join(cudnn_version(int(number)) for number in sorted(filter(None, versions)))
    return Table(scenario, [case for _, case in cases.values()], cudnn or None)


def _rows(text: str) -> Iterator[tuple[int, _Header, list[str]]]:
    """Yields each line that looks like data, and skips titles, notes, rules and blank rows."""
    header, marks, doubtful = None, set(), []
    for number, line in enumerate(re.split(r"\r\n?|\n", text.replace("\ufeff", "")), 1):
        if found := _header(line):
            header = found
        elif header and not line.lstrip().startswith("#"):
            row = _split(line, header.delimiter)
            numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
            if len(numbers) > 2 or re.fullmatch(r"[-+\s\"|,;.]*[0-9][-+\s\"|,;.0-9e]*", line):
                marks |= {mark for cell in numbers for mark in ".," if mark in cell}
                doubtful += [(number, cell) for cell in numbers if _THOUSANDS.fullmatch(cell)]
                if len(marks) > 1 and doubtful:
                    raise InputError(
                        "line {}: {} could mean thousands, as the table has both points and commas "
                        "in numbers. Save it with no grouping of digits.".format(*doubtful[0])
                    )
                yield number, header, row
    if not header:
        headers = " or ".join(",".join(layout.header[:4]) + ",…" for layout in LAYOUTS)
        raise InputError(
            f"it is not a run, a trace or a classic table. A table needs every column of {headers}"
        )


def _header(line: str) -> _Header | None:
    line = re.sub(r"kw[,;.\s\\_]*kh", "kwkh", line.casefold())  # Its comma may be unquoted.
    for layout in LAYOUTS:
        known = {_letters(name): name for name in layout.header}
        if not any(_letters(column) in _letters(line) for column in layout.times):
            continue
        for delimiter in _DELIMITERS:
            columns = [known.get(_letters(cell)) for cell in _split(line, delimiter)]
            if {*layout.columns.values(), *layout.times} <= set(columns):
                if twice := [name for name in columns if name and columns.count(name) > 1]:
                    raise InputError(f"it has two columns named {twice[0]}. Keep one.")
                return _Header(layout, delimiter, columns)
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter in "| ":
        cells = line.split() if delimiter == " " else line.strip().removeprefix("|").split("|")
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            cells = [line]
    return [cell.strip().strip("*`").casefold() for cell in cells]


def _figures(header: _Header, row: list[str]) -> Cells:
    last = max(index for index, name in enumerate(header.columns) if name)
    if len(row) <= last:
        raise ValueError(f"it has {len(row)} of {last + 1} columns, as if cut short")
    # An unquoted decimal comma splits a number, and pushes its digits into the next cell.
    split_number = header.delimiter == "," and "".join(row[last + 1 : last + 2]).isdigit()
    if split_number or any(row[len(header.columns) :]):
        raise ValueError("it has more cells than the header; are decimal commas left unquoted?")
    cells = {}
    for name, cell in zip(header.columns, row, strict=False):
        number = _number(_TRUTH.get(cell, cell))
        if name and number is not None:
            cells[name] = number
        elif name in header.layout.columns.values() or (cell and name in header.layout.times):
            raise ValueError(f"{name} is {cell[:40]!r}, which is not a number")
    return cells


def _number(cell: str) -> float | None:
    if (found := _GROUPED.fullmatch(cell)) and found["group"] != cell.rstrip("0123456789")[-1]:
        cell = cell.replace(found["group"], "")
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) and len(cell) < 50 else None
