"""Gives lazy modules their weights, which they create on their first call."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from profiler.errors import InputError
from profiler.workload.copying import copy_inputs
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.scenario import Workload


def materialise(workload: Workload, dtype: torch.dtype | None, file: Path | None) -> None:
    """Calls a module that has lazy weights once, in eval mode so that it updates nothing."""
    module = workload.fn
    if not isinstance(module, torch.nn.Module):
        return
    if any(map(is_lazy, [*module.parameters(), *module.buffers()])):
        module.to(dtype).eval()
        if failure := find_eager_failure(
            replace(workload, inputs=copy_inputs(workload.inputs)), file
        ):
            raise InputError(failure.message)
