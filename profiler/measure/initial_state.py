"""Restores a workload to the state that it was built in, so that a later call can be checked."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from profiler.workload.building import seed, tensors_in
from profiler.workload.scenario import Workload


class InitialState:
    """A copy of a workload's inputs and buffers. Create it before the workload's first call."""

    def __init__(self, workload: Workload) -> None:
        self._fn = workload.fn
        self._inputs = [(x.detach(), x.detach().clone()) for x in tensors_in(workload.inputs)]
        self._buffers = {name: tensor.clone() for name, tensor in _buffers(workload.fn).items()}

    def restore(self, module_copy: Any = None) -> None:
        """Undoes what calls wrote to the inputs and buffers, and seeds the random generators.

        If a backend runs a copy of the workload's module, that copy's buffers are restored.
        """
        live = _buffers(self._fn if module_copy is None else module_copy)
        buffers = [(live[name], saved) for name, saved in self._buffers.items() if name in live]
        for tensor, saved in [*self._inputs, *buffers]:
            if tensor.shape == saved.shape and not torch.equal(tensor, saved):
                tensor.copy_(saved)
        seed()


def _buffers(fn: object) -> dict[str, torch.Tensor]:
    named = fn.named_buffers() if isinstance(fn, torch.nn.Module) else ()
    return {
        name: tensor.detach()
        for name, tensor in named
        if not is_lazy(tensor) and tensor.layout == torch.strided
    }
