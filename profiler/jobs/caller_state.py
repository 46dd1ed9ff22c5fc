"""Restores what measuring in the caller's process would otherwise change."""

import os
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy
import torch

from profiler.torch_compat import ignore_expected_warnings, preserve_backend_flags


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Restores the random states, the backend flags, the current card and the environment."""
    with ExitStack() as stack:
        stack.enter_context(preserve_backend_flags())
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(cards))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(warnings.catch_warnings())
        ignore_expected_warnings()
        stack.enter_context(quiet_profiler())
        yield


@contextmanager
def outside_autocast(device: torch.device, cache_enabled: bool | None = None) -> Iterator[None]:
    """Leaves the caller's autocast, so that an inner autocast clears its cached casts on exit.

    Otherwise a weight's cached cast would outlast a change of the weight.
    """
    with torch.autocast(device.type, enabled=False, cache_enabled=cache_enabled):
        depth = 1
        while torch.autocast_decrement_nesting():
            depth += 1
        try:
            yield
        finally:
            for _ in range(depth):
                torch.autocast_increment_nesting()


@contextmanager
def quiet_profiler() -> Iterator[None]:
    """Silences the profiler's log, and restores the variables that recording a trace sets."""
    with ExitStack() as stack:
        for name in ("KINETO_LOG_LEVEL", "TEARDOWN_CUPTI"):
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        yield


@contextmanager
def preserve_tensors(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Gives each tensor a copy of its data and no gradient, and then puts the originals back."""
    tensors = list({id(tensor): tensor for tensor in tensors if tensor.is_leaf}.values())
    saved = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor, data, _ in saved:
            tensor.data, tensor.grad = data.clone(), None
        yield
    finally:
        for tensor, data, gradient in saved:
            tensor.data, tensor.grad = data, gradient
