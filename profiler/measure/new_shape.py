"""Times what a new batch size costs in recompiling and in new cuDNN plans."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from profiler.measure.timing import time_single_call
from profiler.torch_compat import map_tensors
from profiler.workload.building import tensors_in
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

_CALLS = 5  # TorchScript uses the first three to fall back, to profile and to compile.


def new_shape_seconds(
    fn: Callable[..., Any], workload: Workload, device: torch.device
) -> float | None:
    """Returns how much longer the first calls at another batch size take than warm ones.

    Returns None if the workload has no batch, or accepts no other size.
    """
    batch = next((t.size(0) for t in tensors_in(workload.inputs) if t.dim()), 0)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or tensor.size(0) != batch:
            return tensor
        # Compilers treat a size of 1 specially, so a small batch grows instead of shrinking.
        rows = [tensor[1:]] if batch > 2 else [tensor, tensor[:1]]
        return torch.cat(rows).detach().requires_grad_(tensor.requires_grad)

    try:
        inputs = map_tensors(resized, workload.inputs)
        call = call_of(fn, dataclasses.replace(workload, inputs=inputs))
        times = [time_single_call(call, device).total_s for _ in range(_CALLS)]
    except torch.AcceleratorError:
        raise
    except Exception:
        return None
    return sum(times) - _CALLS * min(times) if batch else None
