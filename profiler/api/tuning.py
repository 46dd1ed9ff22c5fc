"""Tunes a copy of the caller's module, in the caller's process."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from profiler.api.results import TuningResult
from profiler.errors import InputError, check_seconds
from profiler.jobs.caller_state import preserve_process_state, preserve_tensors
from profiler.measure.environment import describe_environment
from profiler.runs.records import Environment
from profiler.tuning.python_state import PythonState
from profiler.tuning.search import TuningOutcome, tune_workload
from profiler.tuning.search_log import SearchLog
from profiler.workload.building import set_mode
from profiler.workload.copying import copy_inputs
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.lazy import materialise
from profiler.workload.scenario import Skip, Workload
from profiler.workload.sources.live_object import load_live_object

_ALLOWED_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Tuned(torch.nn.Module):
    """Stands in for the original, in inference. `report` prints what was tried and what won."""

    def __init__(self, outcome: TuningOutcome, environment: Environment) -> None:
        super().__init__()
        self.best, self._source, self.training = outcome.fn, outcome.source, False
        self.report = TuningResult(outcome.record, environment)
        self.gain = None if outcome.record.kept_original else outcome.record.gain

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Computes what the original module does."""
        return self.best(*inputs, **keywords)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the Python file that applies the same rewrites with torch alone."""
        if self._source is None:
            raise InputError("No rewrite gained anything, so there is no file. Use the original.")
        try:
            Path(path).write_text(self._source, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def tune(
    module_or_fn: Callable[..., Any],
    /,
    *inputs: Any,
    allow: torch.dtype | None = None,
    budget: float | None = None,
) -> Tuned:
    """Search for rewrites that make this call faster, under torch's current flags and autocast.

    A module is copied, and put in eval mode. `allow` and `budget` are those of `--tune`.
    """
    if allow is not None and allow not in _ALLOWED_DTYPES:
        raise InputError(f"allow takes torch.float16 or torch.bfloat16, not {allow!r}.")
    check_seconds("budget", budget)
    model, device = load_live_object(module_or_fn, inputs)
    casting = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if casting else None
    with (
        preserve_process_state(device),
        torch.no_grad(),
        preserve_tensors(model.captured_tensors),
        torch.autocast(device.type, enabled=False),
    ):
        workload = Workload(model.copy_to(device), copy_inputs(inputs), autocast=autocast)
        set_mode(workload)
        materialise(workload, None, None)
        with PythonState(workload.fn):  # The search must see what a first call does to the state.
            if failure := find_eager_failure(workload, None):
                raise InputError(f"Cannot run {model.name}: {failure.message}.")
        environment = describe_environment(device, None, cold=False)
        try:
            dtype = _ALLOWED_DTYPES[allow] if allow else None
            outcome = tune_workload(workload, device, environment, SearchLog(), dtype, budget)
        except Skip as skip:
            raise InputError(f"{model.name}: {skip}. Tune the parts around that.") from None
    return Tuned(outcome, environment)
