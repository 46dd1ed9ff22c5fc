"""The parts of a page, which the terminal and Markdown each draw in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Heading:
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Line:
    text: str
    tone: Literal["plain", "quiet", "bad"] = "quiet"


@dataclass(frozen=True)
class Alert:
    """A finding."""

    code: str
    message: str
    advice: str


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]  # the lines of a cell after its first are details
    # Only "text" is wrapped. A "note" is text that moves below the table where it has no room.
    kind: Literal["number", "word", "text", "note", "bar"] = "number"
    spare: int = 0  # in a narrow terminal, the highest above 0 is dropped first
    heat: Sequence[float | None] = ()  # from 0 to 1, for each cell


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    caption: str = ""


@dataclass(frozen=True)
class Code:
    """Text to copy. It is never wrapped, except that a command goes on after a backslash."""

    text: str
    caption: str
    commands: bool = False


Block = Heading | Line | Alert | Table | Code
