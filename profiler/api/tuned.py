"""What a tuned model has beside the original's own attributes."""

from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import torch

from profiler.api.results import TuningResult
from profiler.api.saved_modules import migrate
from profiler.errors import InputError
from profiler.jobs.caller_state import preserve_process_state
from profiler.runs.folder import replace_file
from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning.plan_files import to_json, to_python
from profiler.tuning.runtime.in_place import runners_of
from profiler.tuning.runtime.package import make_package
from profiler.tuning.runtime.preparing import prepare
from profiler.tuning.runtime.runner import Runner
from profiler.workload.building import tensors_in

_FORMS = {".json": to_json, ".py": to_python}


class Tuned:
    """A further base of a tuned model's class. The model's own attributes win a clash of names.

    A result of `tune` has `gain`, and `report`, which prints what was tried and what won.
    """

    gain: float | None
    report: TuningResult

    def __getattr__(self, name: str) -> Any:
        runner = next(reversed(runners_of(self).values()), None)
        if name not in ("gain", "report") or not (runner and runner.found):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        record, environment = msgspec.json.decode(runner.found, type=tuple[Tuning, Environment])
        if name == "gain":
            return None if record.kept_original else record.gain
        record.fallbacks = dict(runner.fallbacks)
        return TuningResult(record, environment)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a module that was saved in format 1 arrives here."""
        migrate(self, state)

    def refresh(self) -> None:
        """Drop what was compiled and captured, and prepare the examples again."""
        for runner in runners_of(self).values():
            runner.reset()
            with preserve_process_state(_device_of(runner)):
                prepare(self, runner, may_fail=True)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as .json for `profiler.apply`, or as .py with an `apply` of its own.

        As .pt2, it is a package with the weights as they are now, which runs with torch alone.
        """
        file, runner = Path(path), [*runners_of(self).values()][-1]
        if file.suffix == ".pt2":
            if not file.resolve().parent.is_dir():
                raise InputError(
                    f"Cannot write {path}: there is no such folder. Give another path."
                )
            device = _device_of(runner)
            with preserve_process_state(device), torch.autocast(device.type, enabled=False):
                content = make_package(self, runner, device)
        elif file.suffix not in _FORMS:
            raise InputError(
                f"A plan is saved as .json or .py, and a package as .pt2, not as {file.name}. For "
                "the model with its weights, use torch.save."
            )
        elif runner.plan.changes_nothing:
            raise InputError("No rewrite gained anything, so there is no file. Use the original.")
        else:
            content = _FORMS[file.suffix](runner.plan)
        try:
            replace_file(file, content)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def _device_of(runner: Runner) -> torch.device:
    devices = (x.device for it in runner.examples for x in tensors_in(it.inputs) if x.is_cuda)
    return next(devices, torch.device("cpu"))
