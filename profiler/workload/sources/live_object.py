"""A module or a function that is passed to the Python API."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import torch

from profiler.errors import InputError
from profiler.workload.building import module_tensors, tensors_in
from profiler.workload.user_model import UserModel, check_input_count, model_in_memory

_MAX_FUNCTION_DEPTH = 3


def load_live_object(
    fn: Callable[..., Any], inputs: Sequence[Any]
) -> tuple[UserModel, torch.device]:
    """Checks the caller's arguments, and returns the model with the device that it is on."""
    if not callable(fn):
        kind = "a state dict" if isinstance(fn, dict) else type(fn).__name__
        raise InputError(f"The first argument must be a module or a function, not {kind}.")
    captured = _captured_tensors(fn, _MAX_FUNCTION_DEPTH)
    name = getattr(fn, "__name__", type(fn).__name__)
    model = model_in_memory(fn, name, example_inputs=inputs, captured_tensors=captured)
    check_input_count(model, len(inputs))
    return model, _device_of([*tensors_in(inputs), *module_tensors(fn), *captured])


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise InputError(f"The tensors are on {names}. Put them on the CPU, or on one GPU.")
    return devices.pop() if devices else torch.device("cpu")


def _captured_tensors(fn: object, depth: int) -> list[torch.Tensor]:
    """Finds the tensors that a function reaches through its defaults, globals and closure."""
    if isinstance(fn, partial):
        return _captured_tensors(fn.func, depth)
    if not (inspect.isfunction(fn) and depth):
        return []
    values = [*(fn.__defaults__ or ()), *map(fn.__globals__.get, names_used(fn.__code__))]
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    for value in values[:]:
        if inspect.ismethod(value):
            values.append(value.__self__)
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list | tuple):
            values += value
    return [
        *(value for value in values if isinstance(value, torch.Tensor)),
        *(tensor for value in values for tensor in module_tensors(value)),
        *(tensor for value in values for tensor in _captured_tensors(value, depth - 1)),
    ]


def names_used(code: CodeType) -> set[str]:
    """Returns the global and attribute names that a function and its inner functions use."""
    inner = [names_used(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)
