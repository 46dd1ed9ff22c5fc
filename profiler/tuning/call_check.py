"""Checks a whole tuned call against the original, on inputs that it was not tuned on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error, widened_tolerance
from profiler.torch_compat import map_tensors
from profiler.tuning.runtime.capture import tensors_of
from profiler.tuning.search_log import WrongResult
from profiler.workload.building import in_float64
from profiler.workload.copying import copy_module
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

_MAX_CALL_S_FOR_FLOAT64 = 0.02  # A call in float64 can take a hundred times as long.


class CallCheck:
    """Holds fresh inputs and the right outputs for them, in float64 if that is affordable."""

    def __init__(self, workload: Workload, call_s: float, tolerance: float) -> None:
        self._example = workload
        self._fresh = dataclasses.replace(
            workload, inputs=map_tensors(fresh_values, tuple(workload.inputs))
        )
        self._original_outputs = [
            y.clone() for y in tensors_of(call_of(workload.fn, self._fresh)())
        ]
        if not all(y.isfinite().all() for y in self._original_outputs):
            raise ValueError("its output is not finite on fresh inputs, so nothing can be checked")
        self.all_zeros = not any(y.any() for y in self._original_outputs)
        self.reference_name, self._reference = "original", self._original_outputs
        self.tolerance = tolerance
        exact = self._in_float64() if call_s < _MAX_CALL_S_FOR_FLOAT64 else None
        # A deep model can magnify rounding, and a candidate may be about as far from float64 as
        # the original is. If that is too far for a useful check, it must match the original.
        if exact and (widened := widened_tolerance(tolerance, _worst(self._reference, exact))):
            self.reference_name, self._reference, self.tolerance = "float64", exact, widened

    def error(self, tuned: Callable[..., Any]) -> float:
        """Returns the relative error, or raises `WrongResult` if the outputs are not acceptable."""
        outputs = tensors_of(call_of(tuned, self._fresh)())
        call_of(tuned, self._example)()  # A later call must not overwrite those outputs.
        if [(y.shape, y.dtype) for y in outputs] != [
            (y.shape, y.dtype) for y in self._original_outputs
        ]:
            raise WrongResult("its outputs have other shapes or types")
        error = _worst(outputs, self._reference)
        if not error <= self.tolerance:
            raise WrongResult(f"relative error {error:.2g}, tolerance {self.tolerance:.2g}")
        return error

    def _in_float64(self) -> list[Tensor] | None:
        try:
            wide = in_float64(dataclasses.replace(self._fresh, fn=copy_module(self._fresh.fn)))
            return tensors_of(call_of(wide.fn, wide)())
        except torch.AcceleratorError:
            raise
        except Exception:  # Some ops have no float64 kernel.
            return None


def _worst(outputs: list[Tensor], reference: list[Tensor]) -> float:
    errors = list(map(relative_error, outputs, reference))
    return float(torch.tensor(errors).max())  # Unlike Python's max, this keeps a NaN.


def fresh_values(example: Tensor) -> Tensor:
    """Draws other values from the example's range. Indices and masks are shuffled instead."""
    fresh = torch.empty_like(example)
    if not (example.is_floating_point() and example.numel() and example.isfinite().all()):
        order = torch.randperm(example.numel(), device=example.device)
        return fresh.copy_(example.flatten()[order].view(example.shape))
    low, high = map(float, example.aminmax())
    if low == high:
        return fresh.uniform_(low, low + 1)
    deviation, mean = map(float, torch.std_mean(example.float()))
    return fresh.normal_(mean, deviation).clamp_(low, high)
