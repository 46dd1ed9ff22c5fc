"""Profiles copies of the caller's module and inputs, in the caller's process."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from profiler.api.results import RunResult
from profiler.errors import InputError, check_seconds
from profiler.jobs.in_process import measure_in_process
from profiler.jobs.loops.step_function import measure_step, step_objects
from profiler.runs.records import EAGER, Job, Settings
from profiler.workload.keywords import with_inputs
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
    kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> RunResult:
    """Measure and explain one call, on the device that its tensors are on, under torch's flags.

    The arguments are those of `fuseprof model`. Nothing is written unless `out` names a folder.
    Any other keyword is an input. `kwargs` holds those whose names are taken by these options.
    """
    check_seconds("max_time", max_time)
    folder = None if out is None else Path(out)
    model, device = load_live_object(fn_or_module, inputs, {**(kwargs or {}), **keywords})
    variants = [variants] if isinstance(variants, str) else list(variants)
    call = with_inputs(fn_or_module, model.example_inputs)
    if reachable := step_objects(fn_or_module, call):
        if set(variants) - {EAGER} or autocast or cold:
            raise InputError(
                f"{model.name} updates an optimiser, so it is measured as it is. Leave out "
                "variants, autocast and cold, or profile the model with backward=True."
            )
        return RunResult(measure_step(call, model.name, reachable, max_time, folder), folder)
    values = {"pass": ["forward_backward" if backward else "forward"]}
    if not autocast and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    if autocast:
        values["autocast"] = [dtype_name(str(autocast))]
    job = Job(
        kind="model",
        source="",  # An object in memory has no source, so its run cannot be resumed.
        values=values,
        variants=variants,
        settings=Settings(cold=cold, graph=graph, max_time=max_time),
    )
    # The caller's autocast is now one of the case's values, so each variant turns it on itself.
    with torch.autocast(device.type, enabled=False):
        return RunResult(measure_in_process(job, model, device, folder), folder)
