"""Measures a caller's function in the caller's process, and leaves that as it was."""

import inspect
import os
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from profiler.errors import InputError
from profiler.measure.bench import Bench, ignore_expected_warnings
from profiler.measure.gpu_health import GpuHealth
from profiler.measure.manager import new_run
from profiler.runs.folder import create_folder, save_file, save_run, tidy_folder
from profiler.runs.records import Job, Run
from profiler.runs.relations import relate
from profiler.workload.building import resident_tensors, tensors_in
from profiler.workload.models import check_input_count, in_memory
from profiler.workload.scenario import Workload
from profiler.workload.subject import Subject, load_subject


def measure_here(job: Job, fn: Callable[..., Any], inputs: Sequence[Any], out: Path | None) -> Run:
    subject, device = callers_subject(fn, inputs)
    run = None
    with ExitStack() as stack:
        if out:
            existed = out.is_dir()
            create_folder(out, job.name)
            stack.callback(lambda: tidy_folder(out, keep_run=bool(run), keep_folder=existed))
        stack.enter_context(process_kept(device))
        health = GpuHealth(device, alone=False) if device.type == "cuda" else None
        bench = Bench(job, load_subject(subject, []), device, health)
        outcomes = []
        for request in bench.plan.cases:
            with tensors_kept(subject.outside):
                outcomes.append(bench.measure(request, lambda stage: None))
        failed = [outcome.case for outcome in outcomes if outcome.case.status == "failed"]
        if failed and not any(outcome.built for outcome in outcomes):
            raise InputError(f"Cannot run {subject.name}: {failed[0].reason}.")
        run = new_run(job, bench.plan)
        run.job, run.complete, run.cases = None, True, [outcome.case for outcome in outcomes]
        relate(run.cases)
        for outcome in outcomes:
            if not out:
                outcome.case.trace = None
            elif outcome.case.trace:
                save_file(out, outcome.case.trace, outcome.files[outcome.case.trace])
        if out:
            save_run(out, run)
    return run


def callers_subject(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Subject, torch.device]:
    if not callable(fn):
        kind = "a state dict" if isinstance(fn, dict) else type(fn).__name__
        raise InputError(f"The first argument must be a module or a function, not {kind}.")
    reached = _reached(fn, depth=3)
    name = getattr(fn, "__name__", type(fn).__name__)
    subject = in_memory(fn, name, examples=inputs, outside=reached)
    check_input_count(subject, len(inputs))
    return subject, _device_of([*resident_tensors(Workload(fn, inputs)), *tensors_in(reached)])


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise InputError(f"The tensors are on {names}. Put them on the CPU, or on one GPU.")
    return devices.pop() if devices else torch.device("cpu")


@contextmanager
def process_kept(device: torch.device) -> Iterator[None]:
    """The random states, the backend flags, the current card and the environment."""
    cudnn: Any = torch.backends.cudnn
    flags = [(cudnn, name) for name in ("enabled", "benchmark", "deterministic")]
    flags += [
        (each, "fp32_precision") for each in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    ]
    with ExitStack() as stack:
        for owner, name in flags:
            stack.callback(_restore, owner, name, getattr(owner, name))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(cards))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(warnings.catch_warnings())
        ignore_expected_warnings()
        for name in {"KINETO_LOG_LEVEL", "TEARDOWN_CUPTI"}:
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # no log lines
        yield


def _restore(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) != value:  # setting a precision, even to itself, changes how it reads
        setattr(owner, name, value)


def _reached(fn: object, depth: int) -> list[Any]:
    """The modules and tensors that a function finds by name, and so are not copied with it."""
    if isinstance(fn, partial):
        return _reached(fn.func, depth)
    if not (inspect.isfunction(fn) and depth):
        return []
    values = [*(fn.__defaults__ or ()), *(fn.__globals__.get(name) for name in _names(fn.__code__))]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # not yet set
            values.append(cell.cell_contents)
    for value in values[:]:
        values += [getattr(value, "__self__", None)] * inspect.ismethod(value)
        values += value.values() if isinstance(value, dict) else []
        values += value if isinstance(value, list | tuple) else []
    modules = [value for value in values if isinstance(value, torch.nn.Module)]
    return [
        *(value for value in values if isinstance(value, torch.Tensor)),
        *(tensor for module in modules for tensor in [*module.parameters(), *module.buffers()]),
        *(found for value in values for found in _reached(value, depth - 1)),
    ]


def _names(code: Any) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)


@contextmanager
def tensors_kept(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """They work on copies of their data meanwhile, and have no gradients."""
    tensors = list({id(tensor): tensor for tensor in tensors if tensor.is_leaf}.values())
    saved = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor, data, _ in saved:
            tensor.data, tensor.grad = data.clone(), None
        yield
    finally:
        for tensor, data, gradient in saved:
            tensor.data, tensor.grad = data, gradient
