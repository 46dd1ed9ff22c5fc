"""Tunes a copy of the caller's module, in the caller's process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from profiler.api.results import TuningResult
from profiler.errors import InputError, check_seconds
from profiler.jobs.caller_state import preserve_process_state, preserve_tensors
from profiler.measure.environment import describe_environment
from profiler.runs.folder import replace_file
from profiler.runs.records import Environment
from profiler.tuning.runtime.dispatch import Dispatcher, is_training
from profiler.tuning.runtime.drop_in import DropIn
from profiler.tuning.runtime.module_copy import shared_hooks
from profiler.tuning.search import TuningOutcome, tune_workload
from profiler.tuning.search_log import SearchLog
from profiler.tuning.training_runtime.trainable import TrainingDispatcher
from profiler.views.progress import status_line
from profiler.workload.building import set_mode
from profiler.workload.copying import copy_inputs, copy_module
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.lazy import materialise
from profiler.workload.scenario import Skip, Workload
from profiler.workload.sources.live_object import load_live_object

_ALLOWED_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class Tuned(DropIn):
    """Stands in for the original. `report` prints what was tried and what won."""

    gain: float | None
    report: TuningResult
    _emitted_source: str | None

    def __init__(self, original: Any, outcome: TuningOutcome, environment: Environment) -> None:
        dispatcher = TrainingDispatcher if outcome.record.training else Dispatcher
        super().__init__(original, outcome.plans, dispatcher)
        outcome.hand_over(self)
        # Plain assignment would go to the original, which may have attributes of these names.
        vars(self).update(
            gain=None if outcome.record.kept_original else outcome.record.gain,
            report=TuningResult(outcome.record, environment),
            _emitted_source=outcome.source,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_dispatcher" in state:
            super().__setstate__(state)
        else:  # Version 1 could be pickled only if it had kept the original.
            DropIn.__init__(self, state["_modules"].get("best", state.get("best")), [])
            vars(self).update(gain=None, report=state["report"], _emitted_source=None)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the Python file that applies the same rewrites with torch alone."""
        if self._emitted_source is None:
            raise InputError("No rewrite gained anything, so there is no file. Use the original.")
        try:
            replace_file(Path(path), self._emitted_source.encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def tune(
    module_or_fn: Callable[..., Any],
    /,
    *inputs: Any,
    allow: torch.dtype | None = None,
    budget: float | None = None,
    also: Sequence[Any] = (),
    backward: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Tuned:
    """Search for rewrites that make this call faster, under torch's current flags and autocast.

    A module is copied, and put in eval mode. With `backward`, the call is a training step, and the
    result trains the module's own parameters. `allow` and `budget` are those of `--tune`. `also`
    lists further examples, each a tuple of inputs or a single input. Any other keyword is an input.
    `kwargs` holds those whose names are taken by these options.
    """
    if allow is not None and allow not in _ALLOWED_DTYPES:
        raise InputError(f"allow takes torch.float16 or torch.bfloat16, not {allow!r}.")
    if allow and backward:
        raise InputError("allow is for inference. Call tune under torch.autocast instead.")
    check_seconds("budget", budget)
    if backward and isinstance(module_or_fn, torch.nn.parallel.DistributedDataParallel):
        raise InputError(
            "The ranks' searches would wait for each other. Tune the module first, and wrap the "
            "result in DistributedDataParallel."
        )
    if isinstance(module_or_fn, DropIn):
        module_or_fn = module_or_fn._dispatcher.original
    keywords = {**(kwargs or {}), **keywords}
    model, device = load_live_object(module_or_fn, inputs, keywords)
    further = _further_examples(also, module_or_fn, keywords, device)
    casting = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if casting else None
    with (
        preserve_process_state(device),
        torch.no_grad(),
        preserve_tensors(model.captured_tensors),
        torch.autocast(device.type, enabled=False),
        status_line(Console(stderr=True)) as show,
    ):
        copy = copy_module(module_or_fn, shared_hooks(module_or_fn))
        workload = Workload(copy, copy_inputs(model.example_inputs), autocast=autocast)
        if backward:
            workload = replace(workload, pass_="forward_backward")
        if not (backward and is_training(copy)):  # Frozen batch norms must stay in eval mode.
            set_mode(workload)
        materialise(workload, None, None)
        environment = describe_environment(device, None, cold=False)
        log = SearchLog(lambda step, *_: show(f"Tuning {model.name}: {step}"))
        dtype = _ALLOWED_DTYPES[allow] if allow else None
        try:
            outcome = tune_workload(workload, device, environment, log, dtype, budget, further)
        except Skip as skip:
            remedy = (
                "Change that, or leave out backward" if backward else "Tune the parts around that"
            )
            raise InputError(f"{model.name}: {skip}. {remedy}.") from None
        except Exception:
            for each in (workload.inputs, *further):
                if failure := find_eager_failure(replace(workload, inputs=each), None):
                    raise InputError(f"Cannot run {model.name}: {failure.message}.") from None
            raise
    return Tuned(module_or_fn if backward else workload.fn, outcome, environment)


def _further_examples(
    also: Any, fn: Callable[..., Any], keywords: Mapping[str, Any], device: torch.device
) -> list[Any]:
    """If the first example has keywords, a further one that ends with a dict gives its own."""
    if not isinstance(also, list | tuple):
        raise InputError(f"also takes a list of examples, not a {type(also).__name__}.")
    examples = []
    for example in also:
        args, own = example if isinstance(example, tuple) else (example,), keywords
        if keywords and args and isinstance(args[-1], dict):
            args, own = args[:-1], {**keywords, **args[-1]}
        model, found_on = load_live_object(fn, args, own)
        if found_on != device:
            raise InputError(f"The first example is on {device}. Put those in `also` there too.")
        examples.append(copy_inputs(model.example_inputs))
    return examples
