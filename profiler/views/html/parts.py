"""What a report has beyond the blocks of a terminal's page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from profiler.views.blocks import Block, Table


@dataclass(frozen=True)
class Chart:
    """A chart, as the data that the page's script draws it from."""

    # A figure is Plotly's own. A timeline is redrawn at each zoom, and the memory follows it.
    kind: Literal["figure", "timeline", "memory"]
    data: dict[str, Any]
    caption: str
    note: str = ""


@dataclass(frozen=True)
class CaseList:
    """A table whose rows pick the panels of the same number."""

    table: Table


@dataclass(frozen=True)
class Fold:
    """Blocks that show once their title, or the chart before them, is clicked."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Panels:
    """The details of each case. The page shows one at a time."""

    names: Sequence[str]
    contents: Sequence[Sequence["Part"]]
    first: int


Part = Block | Chart | CaseList | Fold | Panels


@dataclass(frozen=True)
class Report:
    """A whole page."""

    title: str
    header: Sequence[Part]
    sections: dict[str, Sequence[Part]]  # An empty section is left out.
