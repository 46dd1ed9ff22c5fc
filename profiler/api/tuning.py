"""Tuning in the caller's process, on a copy."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from profiler.api.results import TuningResult
from profiler.errors import InputError, check_seconds
from profiler.measure.environment import describe_environment
from profiler.measure.in_process import callers_subject, process_kept, tensors_kept
from profiler.runs.records import Environment
from profiler.tuning.ledger import Ledger
from profiler.tuning.search import Winner, tune_workload
from profiler.workload.building import set_mode
from profiler.workload.misfit import misfit
from profiler.workload.scenario import Skip, Workload
from profiler.workload.subject import copied

_LOWER = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Tuned(torch.nn.Module):
    """Stands in for the original, in inference. `report` prints what was tried and what won."""

    def __init__(self, winner: Winner, environment: Environment) -> None:
        super().__init__()
        fn, fix = winner
        self.best, self._source, self.training = fn, fix.source, False
        self.report = TuningResult(fix.record, environment)
        self.gain = None if fix.record.kept_original else fix.record.gain

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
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
    if allow is not None and allow not in _LOWER:
        raise InputError(f"allow takes torch.float16 or torch.bfloat16, not {allow!r}.")
    check_seconds("budget", budget)
    subject, device = callers_subject(module_or_fn, inputs)
    casting = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if casting else None
    with (
        process_kept(device),
        torch.no_grad(),
        tensors_kept(subject.outside),
        torch.autocast(device.type, enabled=False),
    ):
        workload = Workload(subject.make(device), copied(inputs), autocast=autocast)
        set_mode(workload)
        if found := misfit(workload, None):
            raise InputError(f"Cannot run {subject.name}: {found[1]}.")
        environment = describe_environment(device, None, cold=False)
        try:
            ledger, lower = Ledger(lambda stage: None), _LOWER[allow] if allow else None
            winner = tune_workload(workload, device, environment, ledger, lower, budget)
        except Skip as skip:
            raise InputError(f"{subject.name}: {skip}. Tune the parts around that.") from None
    return Tuned(winner, environment)
