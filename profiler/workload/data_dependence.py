"""Detects Python code that depends on the values in a tensor, which a traced graph cannot hold."""

import traceback
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from profiler.workload.building import tensors_in

_VALUE_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
_VALUE_READS |= {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__"}
_DYNAMIC_SHAPE_OPS = {"nonzero", "argwhere", "masked_select", "bincount"}
_DYNAMIC_SHAPE_OPS |= {"unique", "unique_consecutive"}
_TORCH_FOLDER, _OWN_FOLDER = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


class DataDependenceDetector(TorchFunctionMode):
    """Records the first line that reads a tensor's values, and the first whose shape they set."""

    value_read_at: str | None = None
    dynamic_shape_at: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors_in(args[1:]))
        if name in _VALUE_READS:
            self.value_read_at = self.value_read_at or _calling_line()
        elif name in _DYNAMIC_SHAPE_OPS or masked or (name == "where" and len(args) == 1):
            self.dynamic_shape_at = self.dynamic_shape_at or _calling_line()
        return func(*args, **(kwargs or {}))


def _calling_line() -> str:
    # The innermost frames are this detector's, and the outermost are those that called the model.
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    called = list(takewhile(lambda f: not f.filename.startswith(_OWN_FOLDER), reversed(frames)))
    line = next((f for f in called if not f.filename.startswith(_TORCH_FOLDER)), frames[-1])
    return f"{Path(line.filename).name}, line {line.lineno}"
