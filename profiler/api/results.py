"""What the API returns: a record that prints well, and turns into a DataFrame."""

import io
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from rich.console import Console

from profiler.explain.explanation import AnyRow, Explanation
from profiler.explain.findings import Finding
from profiler.explain.memory.records import Memory
from profiler.explain.steps.breakdown import StepBreakdown
from profiler.files import shown_path
from profiler.runs.compare.records import Comparison, Pair
from profiler.runs.mending import mended
from profiler.runs.records import Case, Environment, Run
from profiler.runs.tuning import Tuning
from profiler.views.blocks import Block, Line
from profiler.views.compare_page import compare_page
from profiler.views.machine import Grid, comparison_grid, run_grid, traces_grid, tries_grid
from profiler.views.markdown import to_markdown
from profiler.views.run_page import RunBy, run_page
from profiler.views.run_remarks import case_warnings, device_facts
from profiler.views.tables import Detail
from profiler.views.terminal import draw
from profiler.views.trace_page import trace_page
from profiler.views.tuning_page import tuning_blocks

if TYPE_CHECKING:
    import pandas


class _Result(ABC):
    _record: object

    @abstractmethod
    def _page(self) -> list[Block]: ...

    def to_dict(self) -> dict[str, Any]:
        """Returns the result as a dict with the keys of `--format json`."""
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._record))
        return document

    def __repr__(self) -> str:
        text, width = io.StringIO(), shutil.get_terminal_size((100, 24)).columns
        draw(self._page(), Console(file=text, width=width, force_jupyter=False, color_system=None))
        return text.getvalue().rstrip("\n")

    def _repr_html_(self) -> str:
        from markdown_it import MarkdownIt

        return str(MarkdownIt("js-default").render(to_markdown(self._page())))


class RunResult(_Result):
    """Measured cases, and the environment that they were measured in."""

    _record: Run

    def __init__(self, run: Run, folder: Path | None) -> None:
        self._record, self.folder = run, folder

    @property
    def cases(self) -> Sequence[Case]:
        """The measured, skipped and failed cases, in the order in which they were planned."""
        return self._record.cases

    @property
    def step_us(self) -> float | None:
        """For a loop, the median step with no profiler, if any step ran without one."""
        return self._record.step_us

    @property
    def tuned_step_us(self) -> float | None:
        """For a script under `--tune` or `--plan`, the median step with the plan."""
        return self._record.tuned_step_us

    @property
    def breakdown(self) -> Sequence[StepBreakdown]:
        """For a loop, the parts of each recorded step."""
        return self._record.breakdown

    @property
    def findings(self) -> Sequence[Finding]:
        """For a loop, the causes of lost time, the costliest first. Each case also has its own."""
        return self._record.findings

    @property
    def memory(self) -> Memory | None:
        """For a loop, the peak and its parts. Each case also has its own."""
        return self._record.memory

    @property
    def environment(self) -> Environment:
        """The device, the flags and the versions of the run."""
        return self._record.environment

    def to_dataframe(self, by: RunBy = "case") -> "pandas.DataFrame":
        """Returns one row for each case, or for each row of one of the cases' tables."""
        return _frame(run_grid(self._record, by))

    def _page(self) -> list[Block]:
        warnings = [Line(f"Warning: {text}", "plain") for text in case_warnings(self._record)]
        detail = Detail(6, folder=shown_path(self.folder) if self.folder else None)
        return [*run_page(mended(self._record, self.folder), "case", detail), *warnings]


class TraceResult(_Result):
    """One table of a trace, and its findings."""

    _record: Explanation

    def __init__(self, whole: Explanation, for_page: Explanation, scratch: object = None) -> None:
        self._record, self._for_page = whole, for_page
        self._scratch = scratch  # A temporary trace must outlive this, since `compare` reads it.

    @property
    def breakdown(self) -> Sequence[StepBreakdown]:
        """The parts of each step."""
        return self._record.breakdown

    @property
    def memory(self) -> Memory | None:
        """The peak and its parts, if the trace has memory events."""
        return self._record.memory

    @property
    def device_time_us(self) -> float:
        """The sum over all kernels, copies and memsets."""
        return self._record.device_time_us

    @property
    def rows(self) -> Sequence[AnyRow]:
        """The rows of the chosen table, the costliest first."""
        return self._record.rows

    @property
    def findings(self) -> Sequence[Finding]:
        """The causes of lost time that the trace shows."""
        return self._record.findings

    def to_dataframe(self) -> "pandas.DataFrame":
        """Returns the rows of the chosen table."""
        return _frame(traces_grid([self._record]))

    def _page(self) -> list[Block]:
        return trace_page(self._for_page, Detail(15))


class CompareResult(_Result):
    """The times of B divided by those of A, case by case."""

    _record: Comparison

    def __init__(self, comparison: Comparison) -> None:
        self._record = comparison

    @property
    def geomean_ratio(self) -> float:
        """The geometric mean of B ÷ A over the matched cases."""
        return self._record.geomean_ratio

    @property
    def failed(self) -> bool:
        """Whether the gate that `fail_above`, `fail_memory_above` and `strict` set has failed."""
        return self._record.failed

    @property
    def rows(self) -> Sequence[Pair]:
        """The cases that both sides measured."""
        return self._record.rows

    def to_dataframe(self) -> "pandas.DataFrame":
        """Returns the matched cases, followed by the unmatched ones."""
        return _frame(comparison_grid(self._record))

    def _page(self) -> list[Block]:
        return compare_page(self._record, Detail(12))


class TuningResult(_Result):
    """What a search tried, and what won."""

    _record: Tuning

    def __init__(self, record: Tuning, environment: Environment) -> None:
        self._record, self._environment = record, environment

    def to_dataframe(self) -> "pandas.DataFrame":
        """Returns one row for each try."""
        return _frame(tries_grid(self._record))

    def _page(self) -> list[Block]:
        facts = Line(" · ".join(device_facts(self._environment)))
        return [*tuning_blocks(self._record, "tuned", Detail(6), summary=True), facts]


def _frame(grid: Grid) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise ImportError("to_dataframe needs pandas: pip install pandas") from None
    return pandas.DataFrame(grid.rows, columns=grid.header)
