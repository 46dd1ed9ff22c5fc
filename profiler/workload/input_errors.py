"""Finds out whether a user's model fails on its inputs in eager mode, and in which module."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from profiler.errors import summarise
from profiler.torch_compat import ConvolutionModule
from profiler.workload.building import autocast_context, tensors_in
from profiler.workload.hooks import module_hooks
from profiler.workload.keywords import with_inputs
from profiler.workload.scenario import Workload

Shapes = list[tuple[int, ...]]


class EagerFailure(NamedTuple):
    """The exception that an eager call raised, and what to tell the user about it."""

    error: Exception
    message: str


def find_eager_failure(workload: Workload, file: Path | None) -> EagerFailure | None:
    """Calls the workload once. If that fails, names the innermost module and its input shapes."""
    stack: list[tuple[str, object, Shapes]] = [("it", None, _shapes(workload.inputs))]

    def enter(path: str, module: torch.nn.Module, inputs: Any) -> None:
        kind = type(module).__name__
        stack.append((f"{kind} ({path})" if path else kind, module, _shapes(inputs)))

    def leave(*_: object) -> None:
        stack.pop()

    with module_hooks(workload.fn, enter, leave), torch.no_grad(), autocast_context(workload):
        try:
            with_inputs(workload.fn, workload.inputs)()
        except Exception as error:
            name, module, shapes = stack[-1]
            sizes = " and ".join("x".join(map(str, shape)) or "a scalar" for shape in shapes)
            cause = _convolution_shape_error(module, shapes) or summarise(error, file)
            sizes = sizes or "its arguments"
            message = f"{name} cannot take {sizes}: {cause}. Check the input's shape and dtype"
            return EagerFailure(error, message)
    return None


def _shapes(inputs: Any) -> Shapes:
    return [tuple(tensor.shape) for tensor in tensors_in(inputs)]


def _convolution_shape_error(module: object, shapes: Shapes) -> str | None:
    if not isinstance(module, ConvolutionModule) or not shapes:
        return None
    shape, axes = shapes[0], ["depth", "height", "width"][-len(module.kernel_size) :]
    if len(shape) not in (len(axes) + 1, len(axes) + 2):
        return f"it needs {len(axes) + 2} sizes (batch, channels, {', '.join(axes)})"
    channels = shape[-len(axes) - 1]
    if channels == module.in_channels:
        return None
    cause = f"it needs {module.in_channels} channels, not {channels}"
    if len(shape) == len(axes) + 1:
        return f"with only {len(shape)} sizes, the first is the channels; {cause}"
    return cause
