"""Notes what the trace of a program cannot say about its tensors."""

import time
from typing import Any

import torch

from profiler.jobs.memory.census import census, storage_of
from profiler.jobs.memory.holders import Holders
from profiler.jobs.users_code import callers
from profiler.torch_compat import tree_leaves
from profiler.torch_compat.memory import plain_tensors
from profiler.trace.events import MemoryFacts


class MemoryWatch:
    """Create it just before a recording starts, and ask for its facts just after that stops."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._inputs = device, list[tuple[int, int]]()
        self._holders = Holders(callers())
        self._before_bytes = sum(it.size_bytes for it in census(device))

    def note_inputs(self, inputs: Any) -> None:
        """Notes what a model is called with, except for the results of another."""
        with plain_tensors():
            for it in tree_leaves(inputs):
                is_given = issubclass(type(it), torch.Tensor) and not it.grad_fn
                if is_given and (storage := storage_of(it, self._device)):
                    self._inputs.append((time.time_ns(), storage[0]))

    def facts(self, device: torch.device, steps: int) -> MemoryFacts:
        """Returns the facts for the device that turned out to be in use."""
        held, is_same = census(device), device == self._device
        on_gpu = device.type == "cuda"
        return MemoryFacts(
            str(device),
            held,
            is_whole_process=True,
            inputs=self._inputs,
            added_bytes=sum(it.size_bytes for it in held) - self._before_bytes if is_same else None,
            holder=self._holders.grown(callers(), device, steps),
            process_peak_bytes=torch.cuda.max_memory_allocated(device) if on_gpu else None,
        )
