"""What counting memory and marking ranges need of torch's private API."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_ERRORS_ALONE = 2

# Inside this, reading a tensor's attributes runs no code of a subclass or a mode.
plain_tensors = torch._C.DisableTorchFunction


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, or any other tensor itself."""
    local: torch.Tensor = vars(tensor).get("_local_tensor", tensor)
    return local


def own_weights(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Returns a module's own parameters and buffers. Unlike `parameters`, it runs no user code."""
    found = vars(module)
    return [*found.get("_parameters", {}).values()], [*found.get("_buffers", {}).values()]


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """Yields what an autograd node keeps. Nothing is unpacked, so no checkpoint runs again."""
    kind: type = type(node)
    for name in _saved_names(kind):
        with suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                if isinstance(data := getattr(each, "data", None), torch.Tensor):
                    yield data


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def node_number(node: Any) -> int:
    """Returns a number that is higher for each autograd node that a thread makes."""
    return int(node._sequence_nr())


def nvtx_library() -> Any:
    """Returns the object that all of `torch.cuda.nvtx` calls."""
    return torch.cuda.nvtx._nvtx


@contextmanager
def quiet_allocator() -> Iterator[None]:
    """Hides the warning that the CPU's allocator logs when a profiler sees an old tensor freed."""
    level = _log_level()
    before, level.value = level.value, max(level.value, _ERRORS_ALONE)
    try:
        yield
    finally:
        level.value = before


@cache
def _log_level() -> ctypes.c_int:
    for library in (Path(torch.__file__).parent / "lib").glob("libc10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()
