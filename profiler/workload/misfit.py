"""Finds out whether a user's layer or model fails on its inputs even eagerly, and says where."""

from pathlib import Path
from typing import Any

import torch

from profiler.errors import summarise
from profiler.workload.building import autocasting, tensors_in
from profiler.workload.scenario import Workload
from profiler.workload.scopes import hooked


def misfit(workload: Workload, file: Path | None) -> tuple[Exception, str] | None:
    fn, inside = workload.fn, []

    def enter(path: str, module: torch.nn.Module, inputs: Any) -> None:
        inside.append((path, module, [tuple(tensor.shape) for tensor in tensors_in(inputs)]))

    def leave(*_: object) -> None:
        inside.pop()

    with hooked(fn, enter, leave), torch.no_grad(), autocasting(workload):
        try:
            fn(*workload.inputs)
        except Exception as error:
            given = [tuple(tensor.shape) for tensor in tensors_in(workload.inputs)]
            path, failed, shapes = inside[-1] if inside else ("", None, given)
            name = f"{type(failed).__name__}{f' ({path})' * bool(path)}" if failed else "it"
            sizes = " and ".join("x".join(map(str, shape)) for shape in shapes)
            cause = _convolution_misfit(failed, shapes) or summarise(error, file)
            return error, f"{name} cannot take {sizes}: {cause}. Check the input's shape and dtype"
    return None


def _convolution_misfit(module: object, shapes: list[tuple[int, ...]]) -> str | None:
    if not isinstance(module, torch.nn.modules.conv._ConvNd) or not shapes:
        return None
    axes = ["depth", "height", "width"][-len(module.kernel_size) :]
    if len(shapes[0]) not in (len(axes) + 1, len(axes) + 2):
        return f"it needs {len(axes) + 2} sizes (batch, channels, {', '.join(axes)})"
    if (channels := shapes[0][-len(axes) - 1]) != module.in_channels:
        unbatched = f"with only {len(axes) + 1} sizes, the first is the channels; " * (
            len(shapes[0]) == len(axes) + 1
        )
        return f"{unbatched}it needs {module.in_channels} channels, not {channels}"
    return None
