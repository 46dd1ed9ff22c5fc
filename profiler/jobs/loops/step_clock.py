"""Times steps without making the host wait for the GPU, which would change them."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import torch

from profiler.jobs.loops.patching import wrapped
from profiler.torch_compat import compiled_frames, data_loader_iterator, loader_settings


class Mark(NamedTuple):
    """The start or the end of a step. The counts are totals since the clock began."""

    host_s: float
    event: torch.cuda.Event | None
    data_wait_s: float
    compiled_frames: int


class StepTime(NamedTuple):
    """What happened between two marks."""

    seconds: float
    data_wait_s: float
    compiled: bool


class Loading(threading.local):
    """The DataLoader that a thread last read, and how long that thread has waited for any."""

    workers: int | None = None
    batches_ahead = 0  # The workers load this many batches before they are needed.
    pins_memory: bool | None = None
    wait_s, depth = 0.0, 0


class StepClock(ExitStack):
    """Also times the waits for every DataLoader, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.loading = Loading()  # A thread that loads ahead makes no step wait.
        self.enter_context(wrapped(data_loader_iterator(), "__next__", self._timed_next))

    def _timed_next(self, plain_next: Callable[[Any], Any], iterator: Any) -> Any:
        loading, start_s = self.loading, perf_counter()
        loading.depth += 1  # A data set may read from a loader of its own.
        try:
            return plain_next(iterator)
        finally:
            loading.depth -= 1
            if not loading.depth:
                loading.wait_s += perf_counter() - start_s
                settings = loader_settings(iterator)
                loading.workers, loading.batches_ahead, loading.pins_memory = settings

    def mark(self, device: torch.device) -> Mark:
        """Notes the time on the host, and has the GPU note when it gets this far."""
        event = None
        if device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(device))
        return Mark(perf_counter(), event, self.loading.wait_s, compiled_frames())


def step_time(start: Mark, end: Mark) -> StepTime:
    """Returns the step between two marks. It waits until the GPU has reached them."""
    seconds = end.host_s - start.host_s
    if start.event and end.event:  # The host may run several steps ahead of the GPU.
        start.event.synchronize()
        end.event.synchronize()
        seconds = start.event.elapsed_time(end.event) / 1e3
    compiled = end.compiled_frames > start.compiled_frames
    return StepTime(seconds, max(end.data_wait_s - start.data_wait_s, 0), compiled)


def device_in_use() -> torch.device:
    """Returns the GPU that holds most of this process's tensors, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    held = {index: torch.cuda.memory_reserved(index) for index in range(count)}
    if not any(held.values()):
        return torch.device("cpu")
    return torch.device("cuda", max(held, key=held.__getitem__))


def is_capturing() -> bool:
    """Returns whether a CUDA graph is being captured, so that nothing really runs."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
