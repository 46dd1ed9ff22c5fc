"""A cold TorchScript copy of a workload: scripted, or else traced where that is safe."""

import io
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from profiler.errors import summarise
from profiler.workload.building import autocasting, tensors_in
from profiler.workload.scenario import Skip, Workload

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__"}
_SIZED_BY_DATA = {
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "unique_consecutive",
    "bincount",
}
_TORCH = str(Path(torch.__file__).parent)


def scripted(workload: Workload, may_trace: bool) -> tuple[Any, list[str]]:
    """The module, and what the user should know about it."""
    try:
        return reloaded(torch.jit.script(workload.fn)), []
    except Exception as error:
        if not may_trace or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = summarise(error)
    if isinstance(workload.fn, torch.fx.GraphModule):
        cause = "it is an exported program"
    with DataWatch() as watch, autocasting(workload):
        workload.fn(*workload.inputs)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        if not watch.read:
            traced = torch.jit.trace(
                workload.fn, tuple(workload.inputs), check_trace=False, strict=False
            )
    # The tracer warns of each size that Python reads. Only one that depends on data can change.
    fixed_a_size = any(doubt.category is torch.jit.TracerWarning for doubt in doubts)
    if where := watch.read or (fixed_a_size and watch.sized):
        raise Skip(
            f"it cannot be scripted ({cause}), and it reads a tensor's values in Python ({where}), "
            "so a trace would keep only what this one input made it do"
        )
    return reloaded(traced), [f"Traced, for these shapes only, since scripting failed: {cause}."]


def reloaded(module: Any) -> Any:
    """Scripting the same code again reuses its warmed plan; a saved and loaded copy is cold."""
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    saved.seek(0)
    return torch.jit.load(saved)


class DataWatch(TorchFunctionMode):
    """Notes where Python first reads a tensor's values, and first makes a shape from them."""

    read: str | None = None
    sized: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors_in(args[1:]))
        if name in _READS:
            self.read = self.read or _callers_line()
        elif name in _SIZED_BY_DATA or masked or (name == "where" and len(args) == 1):
            self.sized = self.sized or _callers_line()
        return func(*args, **(kwargs or {}))


def _callers_line() -> str:
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith((_TORCH, __file__))]
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}"
