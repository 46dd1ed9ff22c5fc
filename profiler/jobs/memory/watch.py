"""Notes what the trace of a program cannot say about its tensors."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from profiler.explain.memory.records import BUFFERS, PARAMETERS, STATE, UNCLASSED
from profiler.jobs.memory.census import census, storage_of
from profiler.jobs.memory.holders import Holders
from profiler.jobs.users_code import callers
from profiler.torch_compat import tree_leaves
from profiler.torch_compat.memory import plain_tensors
from profiler.trace.events import Held, MemoryFacts

_MAX_LISTED = 20_000


class MemoryWatch:
    """Create it before a recording warms up, since it takes time.

    Ask for its facts just after the recording stops.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._inputs = device, list[tuple[int, int]]()
        self._holders = Holders(callers())
        self._before = {*census(device)}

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
        before, after = _bytes_by_part(self._before), _bytes_by_part(held)
        # A loop may end while it is recorded, and its model is then gone by now.
        gone = [part for part in (PARAMETERS, BUFFERS, STATE) if after[part] < before[part]]
        held += [it for it in self._before - {*held} if it.part in gone and is_same]
        on_gpu = device.type == "cuda"
        return MemoryFacts(
            str(device),
            held if len(held) < _MAX_LISTED else self._shortened(held),
            is_whole_process=True,
            inputs=self._inputs,
            added_bytes=after.total() - before.total() if is_same else None,
            holder=self._holders.grown(callers(), device, steps),
            process_peak_bytes=torch.cuda.max_memory_allocated(device) if on_gpu else None,
        )

    def _shortened(self, held: list[Held]) -> list[Held]:
        """Lists the old tensors of no known part as one, since a data set can have millions."""
        given = {address for _, address in self._inputs}

        def is_old(it: Held) -> bool:
            return it in self._before and it.part == UNCLASSED and it.address not in given

        old = Held(0, sum(it.size_bytes for it in held if is_old(it)), UNCLASSED)
        return [old, *(it for it in held if not is_old(it))]


def _bytes_by_part(held: Iterable[Held]) -> Counter[str]:
    sizes = Counter[str]()
    for it in held:
        sizes[it.part] += it.size_bytes
    return sizes
