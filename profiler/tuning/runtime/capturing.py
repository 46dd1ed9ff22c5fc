"""Captures CUDA graphs in a way that harms neither the process nor its other graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

import torch
from torch.cuda import CUDAGraph

from profiler.errors import summarise
from profiler.measure.collectors.memory import WORKSPACE_POOLS
from profiler.torch_compat import close_graph_pool, stream_if_current
from profiler.tuning.runtime.autotuning import on_benchmark_thread_too

_failed_graphs: list[CUDAGraph] = []  # The host's allocator may still refer to these.


class CannotCapture(Exception):
    """A CUDA graph would not do what the call does. The message says why."""


class Card:
    """What all our graphs on one card share: a stream, and cuBLAS's workspace for that stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._lock = device, torch.cuda.Stream(device), RLock()
        self._last_stream = torch.cuda.current_stream(device)
        with torch.cuda.device(device):
            self._workspaces = torch.cuda.MemPool()
        WORKSPACE_POOLS.add(self._workspaces.id)

    def __enter__(self) -> None:
        """Waits for a turn to replay, since threads and streams share each graph's buffers."""
        self._lock.acquire()
        # Comparing the handles is many times quicker than making a `Stream`.
        if stream_if_current(self._device.index) != self._last_stream.cuda_stream:
            (current := torch.cuda.current_stream(self._device)).wait_stream(self._last_stream)
            self._last_stream = current

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @contextmanager
    def capturing(self, sibling: CUDAGraph | None = None) -> Iterator[CUDAGraph]:
        """Captures the block, or raises `CannotCapture`. A sibling shares its memory pool."""
        graph, pool = CUDAGraph(), sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        with self._lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            on_benchmark_thread_too(self._make_workspace)
            if not sibling:  # A new pool cannot use the memory that the allocator has cached.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            try:
                with _capture(graph, pool):
                    yield graph
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError):
                    _failed_graphs.append(graph)
                close_graph_pool(self._device, pool)
                # Torch's random generator takes itself to be in a capture until one has ended.
                with _capture(CUDAGraph(), None):
                    torch.zeros(1, device=self._device)
                raise CannotCapture(summarise(error)) from None

    def _make_workspace(self) -> None:
        """Has cuBLAS allocate this thread's workspace in a pool that is never given back.

        Torch frees all workspaces whenever `mode="reduce-overhead"` records, and a graph that had
        an ordinary one would then crash. Freeing them here would do that to the user's own graphs.
        """
        pool = torch.cuda.use_mem_pool(self._workspaces, self._device.index)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), pool:
            x = torch.ones(16, 16, device=self._device)
            torch.addmm(x[0], x @ x, x)


@contextmanager
def _capture(graph: CUDAGraph, pool: Any) -> Iterator[None]:
    # In this mode, other threads such as a DataLoader's may go on allocating memory.
    graph.capture_begin(pool, "thread_local")
    try:
        yield
    finally:
        graph.capture_end()


@cache
def card_for(device: torch.device) -> Card:
    """Returns the one `Card` of a device."""
    return Card(
        torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    )


def require_no_host_work(call: Callable[[], object]) -> None:
    """Makes a warm call. Raises `CannotCapture` if it waits for the card or draws on the CPU."""
    state, mode = torch.get_rng_state(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(each.message) for each in caught or ()):
        raise CannotCapture("the host waits for the card")
    if not torch.equal(state, torch.get_rng_state()):
        raise CannotCapture("it draws random numbers on the CPU")
