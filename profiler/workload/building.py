"""Builds a workload reproducibly, and finds the tensors in it."""

import dataclasses
import random
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from torch.nn.parameter import is_lazy

from profiler.runs.records import Params
from profiler.torch_compat import map_tensors
from profiler.workload.parameters import instantiate
from profiler.workload.scenario import Scenario, Variant, Workload


def seed() -> None:
    """Seeds the random generators of Python, NumPy and torch."""
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    # Before CUDA starts, torch would queue the seed, and apply it to the caller's later work.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)


def build_workload(
    scenario: Scenario, variant: Variant, params: Params, device: torch.device
) -> Workload:
    """Builds and checks a variant's workload. Every call gives the same weights and inputs."""
    seed()
    with torch.no_grad():
        workload = (variant.build or scenario.build)(instantiate(scenario, params), device)
    if not isinstance(workload, Workload) or not isinstance(workload.inputs, tuple | list):
        raise TypeError("build must return profiler.Workload(module_or_function, (input, ...))")
    if workload.pass_ not in (None, "forward", "backward", "forward_backward"):
        raise ValueError(f"pass_ is forward, backward or forward_backward, not {workload.pass_!r}")
    set_mode(workload)
    # Otherwise one device's time would be reported under the name of another.
    devices = {tensor.device for tensor in resident_tensors(workload)}
    if devices and (device not in devices or devices - {device, torch.device("cpu")}):
        raise ValueError(
            f"the workload is on {', '.join(sorted(map(str, devices)))} and the run on {device}; "
            "put it on the device that build is given"
        )
    return workload


def set_mode(workload: Workload) -> None:
    """Puts a module in training mode if the workload has a training pass, or else in eval mode."""
    if isinstance(workload.fn, torch.nn.Module):
        with suppress(NotImplementedError):  # An exported program's mode is fixed.
            workload.fn.train(workload.pass_ is not None)


def in_dtype(workload: Workload, dtype: torch.dtype) -> Workload:
    """Returns the workload in a wider dtype, with no autocast. A module is converted in place."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    if isinstance(workload.fn, torch.nn.Module):
        workload.fn.double() if dtype == torch.float64 else workload.fn.float()
    inputs = map_tensors(widen, workload.inputs)
    return dataclasses.replace(workload, inputs=inputs, autocast=None)


def autocast_context(workload: Workload) -> AbstractContextManager[object]:
    """Returns a reusable context that applies the workload's autocast, if it has any."""
    if workload.autocast is None:
        return nullcontext()
    on_gpu = any(tensor.is_cuda for tensor in resident_tensors(workload))
    return torch.autocast("cuda" if on_gpu else "cpu", workload.autocast)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Lists the tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def module_tensors(fn: object) -> list[torch.Tensor]:
    """Returns a module's parameters and buffers, but for lazy ones. Anything else has none."""
    tensors = [*fn.parameters(), *fn.buffers()] if isinstance(fn, torch.nn.Module) else []
    return [tensor for tensor in tensors if not is_lazy(tensor)]


def resident_tensors(workload: Workload) -> list[torch.Tensor]:
    """Returns the tensors that exist between calls: the inputs, parameters and buffers."""
    return [*tensors_in(workload.inputs), *module_tensors(workload.fn)]


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is in a channels-last layout, and not contiguous as well."""
    in_order = tensor.dim() in (4, 5) and tensor.layout == torch.strided
    return in_order and tensor.movedim(1, -1).is_contiguous() and not tensor.is_contiguous()


def name_of_dtype(dtype: torch.dtype) -> str:
    """Returns a name such as "float32"."""
    return str(dtype).removeprefix("torch.")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error means that the GPU or the host ran out of memory."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(
        re.search(
            "can't allocate memory|out of memory|bad_alloc|calculation overflowed", str(error)
        )
    )
