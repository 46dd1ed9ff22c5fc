"""Builds a workload, the same on every call, and finds the tensors in it."""

import dataclasses
import random
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from profiler.runs.records import Params
from profiler.workload.parameters import instantiate
from profiler.workload.scenario import Scenario, Variant, Workload


def seed() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():  # or the seed would wait, and reach a caller's own numbers
        torch.cuda.manual_seed(0)


def build_workload(
    scenario: Scenario, variant: Variant, params: Params, device: torch.device
) -> Workload:
    seed()
    with torch.no_grad():
        workload = (variant.build or scenario.build)(instantiate(scenario, params), device)
    if not isinstance(workload, Workload) or not isinstance(workload.inputs, tuple | list):
        raise TypeError("build must return profiler.Workload(module_or_function, (input, ...))")
    if workload.pass_ not in (None, "forward", "backward", "forward_backward"):
        raise ValueError(f"pass_ is forward, backward or forward_backward, not {workload.pass_!r}")
    set_mode(workload)
    # Otherwise one device's time would be reported under the name of another.
    places = {tensor.device for tensor in resident_tensors(workload)}
    if places and (device not in places or places - {device, torch.device("cpu")}):
        raise ValueError(
            f"the workload is on {', '.join(sorted(map(str, places)))} and the run on {device}; "
            "put it on the device that build is given"
        )
    return workload


def set_mode(workload: Workload) -> None:
    if isinstance(workload.fn, torch.nn.Module):
        with suppress(NotImplementedError):  # an exported program's mode is fixed
            workload.fn.train(workload.pass_ is not None)


def in_float64(workload: Workload) -> Workload:
    """The same values in the wider type. A module is converted in place."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().double().requires_grad_(tensor.requires_grad)

    if isinstance(workload.fn, torch.nn.Module):
        workload.fn.double()
    inputs = tree_map_only(torch.Tensor, widen, workload.inputs)
    return dataclasses.replace(workload, inputs=inputs, autocast=None)


def autocasting(workload: Workload) -> AbstractContextManager[object]:
    """It can be entered again and again."""
    if workload.autocast is None:
        return nullcontext()
    on_gpu = any(tensor.is_cuda for tensor in resident_tensors(workload))
    return torch.autocast("cuda" if on_gpu else "cpu", workload.autocast)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def resident_tensors(workload: Workload) -> list[torch.Tensor]:
    """The inputs, and a module's parameters and buffers."""
    fn = workload.fn
    state = [*fn.parameters(), *fn.buffers()] if isinstance(fn, torch.nn.Module) else []
    return [*tensors_in(workload.inputs), *state]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(
        re.search(
            "can't allocate memory|out of memory|bad_alloc|calculation overflowed", str(error)
        )
    )
