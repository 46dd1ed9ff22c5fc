"""Corrects, for a page, what an earlier release worked out wrongly from a run's traces."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.explain.evidence import Evidence
from profiler.explain.steps.breakdown import mean_parts
from profiler.explain.steps.loop import BACKWARD, OPTIMISER
from profiler.runs.records import Case, Run
from profiler.trace.reader import read_trace


def mended(run: Run, folder: Path | None) -> Run:
    """Returns the run with the passes of an optimiser's closure split from the optimiser."""
    return replace(run, cases=[_mended(case, folder) for case in run.cases]) if folder else run


def _mended(case: Case, folder: Path) -> Case:
    parts, file = mean_parts(case.breakdown), folder / Path(case.trace or "").name
    if OPTIMISER in parts and BACKWARD not in parts and file.is_file() and not file.is_symlink():
        with suppress(InputError):
            return replace(case, breakdown=Evidence(read_trace(file)).breakdown)
    return case
