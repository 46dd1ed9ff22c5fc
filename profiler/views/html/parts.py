"""What a report has beyond the blocks of a terminal's page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from profiler.views.blocks import Block, Table


@dataclass(frozen=True)
class Chart:
    kind: Literal["figure", "timeline"]  # a Plotly figure, or tracks that are drawn at each zoom
    data: dict[str, Any]
    caption: str
    note: str = ""


@dataclass(frozen=True)
class CaseList:
    """A table whose rows pick the panels of the same number."""

    table: Table


@dataclass(frozen=True)
class Panels:
    """One for each case, of which one shows at a time."""

    names: Sequence[str]
    contents: Sequence[Sequence["Part"]]
    first: int


Part = Block | Chart | CaseList | Panels


@dataclass(frozen=True)
class Report:
    title: str
    header: Sequence[Part]
    sections: dict[str, Sequence[Part]]  # an empty one is left out
