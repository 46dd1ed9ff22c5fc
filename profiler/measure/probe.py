"""One call from the inputs and buffers as they were built, kept for its outputs and its memory."""

from typing import Any

import torch

from profiler.measure import memory
from profiler.workload.building import resident_tensors, seed, tensors_in
from profiler.workload.passes import Call
from profiler.workload.scenario import Workload


class Probe:
    """Make it before the workload's first call."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._inputs = [tensor.detach() for tensor in tensors_in(workload.inputs)]
        self._pristine = [tensor.clone() for tensor in self._inputs]
        self._buffers = {name: tensor.clone() for name, tensor in _buffers(workload.fn).items()}
        self._allocated, self._pools = 0, memory.graph_pools(device)
        self.output: Any = None

    def reset(self, scripted: Any = None) -> None:
        """`scripted` is the copy of the workload's module that runs, if there is one."""
        self.output = None
        buffers = _buffers(self._workload.fn if scripted is None else scripted)
        state = [(buffers[name], first) for name, first in self._buffers.items() if name in buffers]
        for tensor, first in [*zip(self._inputs, self._pristine, strict=True), *state]:
            if tensor.shape == first.shape and not torch.equal(tensor, first):  # a call wrote to it
                tensor.copy_(first)
        seed()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._allocated = torch.cuda.memory_allocated(self._device)

    def run(self, call: Call) -> None:
        self.output = call()

    def peak_memory(self, call: Call) -> int | None:
        """The inputs and weights, plus the most that the probed call held beyond them."""
        if self._workload.pass_ == "backward":
            return None  # its graph is kept between calls, so it is never freed as in training
        device = self._device
        tensors = [t for t in resident_tensors(self._workload) if t.device == device]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        if device.type == "cuda":
            rise = memory.gpu_peak(device, self._pools) - self._allocated
        else:
            rise = memory.cpu_rise(call)
        return sum(storages.values()) + rise


def _buffers(fn: object) -> dict[str, torch.Tensor]:
    named = fn.named_buffers() if isinstance(fn, torch.nn.Module) else ()
    return {name: tensor.detach() for name, tensor in named if tensor.layout == torch.strided}
