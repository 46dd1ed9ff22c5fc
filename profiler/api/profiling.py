"""Profiles copies of the caller's module and inputs, in the caller's process."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from profiler.api.results import RunResult
from profiler.errors import check_seconds
from profiler.jobs.in_process import measure_in_process
from profiler.runs.records import Job, Settings
from profiler.workload.sources.input_text import dtype_name
from profiler.workload.sources.live_object import load_live_object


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
    if autocast:
        values["autocast"] = [dtype_name(str(autocast))]
    job = Job(
        kind="model",
        source="",  # An object in memory has no source, so its run cannot be resumed.
        values=values,
        variants=[variants] if isinstance(variants, str) else list(variants),
        settings=Settings(cold=cold, graph=graph, max_time=max_time),
    )
    folder = None if out is None else Path(out)
    model, device = load_live_object(fn_or_module, inputs)
    return RunResult(measure_in_process(job, model, device, folder), folder)
