"""Measures the peak tensor memory of one call."""

import gc
from collections import Counter
from itertools import accumulate

import torch

from profiler.explain.memory.records import BUFFERS, INPUTS, PARAMETERS
from profiler.torch_compat import cpu_allocations
from profiler.torch_compat.memory import quiet_allocator
from profiler.trace.events import Held, MemoryFacts
from profiler.workload.building import module_tensors, tensors_in
from profiler.workload.passes import Call
from profiler.workload.scenario import Workload

PoolId = tuple[int, ...]

# These hold a library's workspaces, which belong to no call, as they do not in eager mode.
WORKSPACE_POOLS: set[PoolId] = set()


class PeakMemory:
    """Create it before the workload is prepared, so that older CUDA graphs are not counted."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._older_pools = _graph_pools(device).keys()
        self._allocated_at_start = 0

    def start(self) -> None:
        """Resets the GPU's statistics. Call it just before the call that is to be measured."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._allocated_at_start = torch.cuda.memory_allocated(self._device)

    def read_bytes(self, call: Call) -> int | None:
        """Returns the size of the inputs and weights, plus the most that the call allocated.

        A CPU keeps no statistics, so there `call` runs once more under a profiler of its own.
        """
        if self._workload.pass_ == "backward":
            return None  # Its autograd graph is kept between calls, and not freed as in training.
        if self._device.type == "cuda":
            allocated = self._gpu_peak() - self._allocated_at_start
        else:
            with quiet_allocator():
                allocated = max(accumulate(cpu_allocations(call), initial=0))
        return sum(it.size_bytes for it in self.facts().held) + allocated

    def facts(self) -> MemoryFacts:
        """Returns the tensors that the workload holds between calls."""
        fn, held = self._workload.fn, {}
        buffers = {*map(id, fn.buffers())} if isinstance(fn, torch.nn.Module) else set()
        parts = [(it, INPUTS) for it in tensors_in(self._workload.inputs)]
        parts += [(it, BUFFERS if id(it) in buffers else PARAMETERS) for it in module_tensors(fn)]
        for tensor, part in parts:
            if tensor.device == self._device and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                held[storage.data_ptr()] = Held(storage.data_ptr(), storage.nbytes(), part)
        return MemoryFacts(str(self._device), [*held.values()])

    def _gpu_peak(self) -> int:
        peak, pools = torch.cuda.max_memory_allocated(self._device), _graph_pools(self._device)
        if pools.keys() - self._older_pools:
            # The pool of a discarded graph stays until the cache is emptied.
            gc.collect()
            torch.cuda.empty_cache()
            pools = _graph_pools(self._device)
        return peak + sum(size for pool, size in pools.items() if pool not in self._older_pools)


def _graph_pools(device: torch.device) -> Counter[PoolId]:
    """Returns the bytes of each CUDA graph's pool. A replay uses that, and allocates nothing."""
    pools = Counter[PoolId]()
    for segment in torch.cuda.memory_snapshot() if device.type == "cuda" else ():
        if segment["device"] == device.index and any(segment["segment_pool_id"]):
            pools[tuple(segment["segment_pool_id"])] += segment["total_size"]
    return Counter({pool: size for pool, size in pools.items() if pool not in WORKSPACE_POOLS})
