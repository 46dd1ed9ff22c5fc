"""The parts of a page, which the terminal and Markdown each draw in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Heading:
    """A title, with smaller text after it."""

    text: str
    detail: str = ""


@dataclass(frozen=True)
class Line:
    """A sentence or two."""

    text: str
    tone: Literal["plain", "quiet", "bad"] = "quiet"


@dataclass(frozen=True)
class Alert:
    """A finding."""

    code: str
    message: str
    advice: str
    others: Sequence[str] = ()  # In a browser, these give other cases' evidence for the same cause.


@dataclass(frozen=True)
class Column:
    """One column of a table, with its cells already formatted."""

    title: str
    cells: Sequence[str]  # The lines of a cell after its first are details.
    # Only "text" is wrapped. A "note" is text that moves below the table where it has no room.
    kind: Literal["number", "word", "text", "note", "bar"] = "number"
    spare: int = 0  # A narrow terminal drops columns above 0, the highest first.
    heat: Sequence[float | None] = ()  # Each cell's colour goes from 0 to 1.
    cases: Sequence[int | None] = ()  # In a browser, each cell leads to the case of this number.


@dataclass(frozen=True)
class Table:
    """Columns of equal length."""

    columns: Sequence[Column]
    caption: str = ""
    across: str = ""  # In a browser, this stands above a heat map's columns.
    # In a browser, each row leads to the timeline's spans of this convolution's key or module.
    convs: Sequence[str] = ()
    modules: Sequence[str] = ()


@dataclass(frozen=True)
class Code:
    """Text to copy. It is never wrapped, except that a command goes on after a backslash."""

    text: str
    caption: str
    commands: bool = False


@dataclass(frozen=True)
class Verdict:
    """The answer that opens a page: a few labelled lines, and the command to give next."""

    lines: Sequence[tuple[str, str]]
    command: str = ""


Block = Heading | Line | Alert | Table | Code | Verdict
