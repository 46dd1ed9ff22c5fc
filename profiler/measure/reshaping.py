"""What it costs to meet a new batch size: recompiling, and cuDNN's new plans."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from profiler.measure.timing import time_one
from profiler.workload.building import tensors_in
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

_CALLS = 5  # TorchScript falls back, profiles and compiles in the first three


def new_shape_seconds(
    fn: Callable[..., Any], workload: Workload, device: torch.device
) -> float | None:
    """The time of the first calls beyond that of warm ones. None if it takes no other size."""
    batch = next((t.size(0) for t in tensors_in(workload.inputs) if t.dim()), 0)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or tensor.size(0) != batch:
            return tensor
        rows = [tensor[1:]] if batch > 2 else [tensor, tensor[:1]]  # a batch of 1 is special
        return torch.cat(rows).detach().requires_grad_(tensor.requires_grad)

    try:
        inputs = tree_map_only(torch.Tensor, resized, workload.inputs)
        call = call_of(fn, dataclasses.replace(workload, inputs=inputs))
        times = [time_one(call, device)[0] for _ in range(_CALLS)]
    except torch.AcceleratorError:
        raise
    except Exception:
        return None
    return sum(times) - _CALLS * min(times) if batch else None
