"""Holds a whole tuned call against the original, on inputs that it was not tuned on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from profiler.measure.check import MOST_ROUNDING, ROUNDING_MARGIN, relative_error
from profiler.tuning.ledger import Wrong
from profiler.tuning.runtime.capture import tensors_of
from profiler.workload.building import in_float64
from profiler.workload.models import deep_copy
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

_AFFORDABLE = 0.02  # seconds a call; float64 can take a hundred times as long


class CallCheck:
    def __init__(self, workload: Workload, seconds: float, tolerance: float) -> None:
        self._tuned_on = workload
        self._fresh = dataclasses.replace(
            workload, inputs=tree_map_only(Tensor, _fresh, tuple(workload.inputs))
        )
        self._usual = [y.clone() for y in tensors_of(call_of(workload.fn, self._fresh)())]
        if not all(y.isfinite().all() for y in self._usual):
            raise ValueError("its output is not finite on fresh inputs, so nothing can be checked")
        exact = self._in_float64() if seconds < _AFFORDABLE else None
        self.reference = "float64" if exact else "original"
        self._truth = exact or self._usual
        # A deep model can magnify rounding. Then a candidate may be about as far off as it is.
        rounding = self._error(self._usual)
        self.tolerance = max(tolerance, min(ROUNDING_MARGIN * rounding, MOST_ROUNDING))

    def error(self, tuned: Callable[..., Any]) -> float:
        """Raises `Wrong` unless the values, the types and the ownership of the outputs hold."""
        outputs = tensors_of(call_of(tuned, self._fresh)())
        call_of(tuned, self._tuned_on)()  # which must not overwrite them
        if [(y.shape, y.dtype) for y in outputs] != [(y.shape, y.dtype) for y in self._usual]:
            raise Wrong("its outputs have other shapes or types")
        error = self._error(outputs)
        if not error <= self.tolerance:
            raise Wrong(f"relative error {error:.2g}, tolerance {self.tolerance:.2g}")
        return error

    def _error(self, outputs: list[Tensor]) -> float:
        errors = list(map(relative_error, outputs, self._truth))
        return float(torch.tensor(errors).max())  # unlike Python's, it keeps a NaN

    def _in_float64(self) -> list[Tensor] | None:
        try:
            wide = in_float64(dataclasses.replace(self._fresh, fn=deep_copy(self._fresh.fn)))
            return tensors_of(call_of(wide.fn, wide)())
        except torch.AcceleratorError:
            raise
        except Exception:  # not everything runs in float64
            return None


def _fresh(example: Tensor) -> Tensor:
    """Other values from the same range. Indices and masks are shuffled."""
    twin = torch.empty_like(example)
    if not (example.is_floating_point() and example.numel() and example.isfinite().all()):
        order = torch.randperm(example.numel(), device=example.device)
        return twin.copy_(example.flatten()[order].view(example.shape))
    least, most = map(float, example.aminmax())
    if least == most:
        return twin.uniform_(least, least + 1)
    deviation, mean = map(float, torch.std_mean(example.float()))
    return twin.normal_(mean, deviation).clamp_(least, most)
