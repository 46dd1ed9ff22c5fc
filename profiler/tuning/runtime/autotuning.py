"""Lets cuDNN time its kernels for a tuned model alone.

A shape's first call fixes its kernel for that thread, whatever the flag is later. On a thread of
its own the flag takes effect, and the caller's other convolutions keep their kernels.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import torch

from profiler.torch_compat import is_deterministic

_THREAD, _IS_IN_USE = ThreadPoolExecutor(1), Event()


def on_benchmark_thread_too(prepare: Callable[[], object]) -> None:
    """Calls a function here, and again on cudnn.benchmark's thread if any model uses that."""
    prepare()
    if _IS_IN_USE.is_set():
        _THREAD.submit(prepare).result()


def may_autotune(device: torch.device) -> bool:
    """Returns whether the user's flags allow it, and have not turned it on already."""
    return device.type == "cuda" and not (torch.backends.cudnn.benchmark or is_deterministic())


def with_cudnn_benchmark(fn: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Returns a function that runs `fn` on that thread. The flag is on for its first call only."""
    is_first = True
    _IS_IN_USE.set()

    def on_thread(stream: torch.cuda.Stream, inputs: tuple[Any, ...], inference: bool) -> Any:
        nonlocal is_first
        torch.cuda.set_device(device)
        with torch.inference_mode(inference), torch.no_grad(), torch.cuda.stream(stream):
            if not is_first:
                return fn(*inputs)
            before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
            try:
                return fn(*inputs)
            finally:
                torch.backends.cudnn.benchmark, is_first = before, False

    def call(*inputs: Any) -> Any:
        stream, inference = torch.cuda.current_stream(device), torch.is_inference_mode_enabled()
        return _THREAD.submit(on_thread, stream, inputs, inference).result()

    return call
