"""Profiling in the caller's process, on copies."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from profiler.api.results import RunResult
from profiler.errors import check_seconds
from profiler.measure.in_process import measure_here
from profiler.runs.records import Job, Settings
from profiler.workload.input_text import dtype_name


def profile(
    fn_or_module: Callable[..., Any],
    /,
    *inputs: Any,
    variants: Sequence[str] = (),
    backward: bool = False,
    autocast: torch.dtype | None = None,
    cold: bool = False,
    graph: bool = False,
    max_time: float | None = None,
    out: str | PathLike[str] | None = None,
) -> RunResult:
    """Measure and explain one call, on the device that its tensors are on, under torch's flags.

    The arguments are those of `fuseprof model`. Nothing is written unless `out` names a folder.
    """
    check_seconds("max_time", max_time)
    values = {"pass": ["forward_backward" if backward else "forward"]}
    values |= {"autocast": [dtype_name(str(autocast))]} if autocast else {}
    job = Job(
        kind="model",
        source="",  # it has none, so it cannot be resumed
        values=values,
        variants=[variants] if isinstance(variants, str) else list(variants),
        settings=Settings(cold=cold, graph=graph, max_time=max_time),
    )
    folder = None if out is None else Path(out)
    return RunResult(measure_here(job, fn_or_module, inputs, folder), folder)
