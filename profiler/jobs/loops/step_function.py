"""Measures a function that is a whole training step, and leaves all that it trains as it was."""

import copy
import inspect
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from profiler.errors import InputError, summarise
from profiler.jobs.caller_state import preserve_process_state, preserve_tensors
from profiler.jobs.loops.assembling import assemble_run
from profiler.jobs.loops.recorder import TIMING_S, Recorder, new_raw
from profiler.jobs.loops.step_clock import StepClock
from profiler.jobs.loops.tracing import Tracer
from profiler.runs.folder import create_folder, tidy_folder
from profiler.runs.records import EAGER, Run
from profiler.torch_compat import map_tensors
from profiler.workload.building import module_tensors, tensors_in
from profiler.workload.sources.live_object import names_used, reachable_from

_TRAINING_HELPERS = (Optimizer, LRScheduler, torch.amp.GradScaler)
_KEY = "function"


def step_objects(fn: Callable[..., Any], call: Callable[[], object]) -> list[object]:
    """Returns the objects that a call of `fn` reaches, if it is a step that owns an optimiser."""
    code = fn.forward if isinstance(fn, torch.nn.Module) else fn
    if not (inspect.isroutine(code) or isinstance(code, partial)):
        code = code.__call__  # type: ignore[operator]
    reachable = [*reachable_from(code), *reachable_from(call)]
    functions = [it for it in (code, *reachable) if inspect.isfunction(it)]
    functions += [code.func] if isinstance(code, partial) and inspect.isfunction(code.func) else []
    names = {name for function in functions for name in names_used(function.__code__)}
    # A trainer's other methods reach its optimiser too, but never use it.
    owns = any(isinstance(each, Optimizer) for each in reachable) and names & {"step", "backward"}
    return reachable if owns else []


def measure_step(
    call: Callable[[], object],
    name: str,
    reachable: Sequence[object],
    max_time_s: float | None,
    out: Path | None,
) -> Run:
    """Calls the step again and again, as a loop would. `out` may name a run folder."""
    tensors = tensors_in([*reachable, *map(module_tensors, reachable)])
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    run = None
    with ExitStack() as stack:
        if out:
            existed = out.is_dir()
            create_folder(out, name)
            stack.callback(lambda: tidy_folder(out, keep_run=bool(run), keep_folder=existed))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with (
            preserve_process_state(device),
            _preserve_training(reachable),
            torch.enable_grad(),
            StepClock() as clock,
            Tracer(scratch, _KEY) as tracer,
        ):
            raw = new_raw(_KEY, "A step ends with a call of the function.", device)
            recorder = Recorder(scratch, raw, clock, tracer, timing_s=max_time_s or TIMING_S)
            try:
                while not recorder.done:
                    try:
                        call()
                    except Exception as error:
                        raise InputError(f"Cannot run {name}: {summarise(error)}.") from None
                    recorder.end_step()
            finally:
                recorder.finish()
        assembled = assemble_run(scratch, name, [], EAGER)
        assert assembled
        if out:
            assembled.store(out)
        run = assembled.run
    return run


@contextmanager
def _preserve_training(reachable: Sequence[object]) -> Iterator[None]:
    """Restores the weights, their gradients, and the optimisers, schedulers and scalers."""
    helpers = {id(it): it for it in reachable if isinstance(it, _TRAINING_HELPERS)}.values()
    optimisers = [each for each in helpers if isinstance(each, Optimizer)]
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    modules = [m for it in reachable if isinstance(it, torch.nn.Module) for m in it.modules()]
    tensors = tensors_in([*reachable, *groups, *map(module_tensors, reachable)])
    dicts: list[dict[str, Any]] = [*map(vars, helpers), *groups]
    tensors += [value for each in dicts for value in each.values() if torch.is_tensor(value)]
    saved = [(each, each.copy()) for each in dicts]
    modes = [(module, module.training) for module in modules if "training" in vars(module)]
    try:
        for optimiser in optimisers:
            states = {
                p: map_tensors(torch.clone, copy.copy(it)) for p, it in optimiser.state.items()
            }
            optimiser.state = defaultdict(dict, states)
        with preserve_tensors(tensors):
            yield
    finally:
        for each, contents in saved:
            each.clear()
            each.update(contents)
        for module, training in modes:
            module.training = training
