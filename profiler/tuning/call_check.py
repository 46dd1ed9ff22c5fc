"""Checks a whole tuned call against the original, on the user's example and on fresh inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error, widened_tolerance
from profiler.torch_compat import map_tensors
from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.search_log import WrongResult
from profiler.workload.building import in_dtype
from profiler.workload.copying import copy_module
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

# If two inputs give outputs within this share of the tolerance, the input does not reach them.
_BLIND_SHARE = 0.1


class _Sample(NamedTuple):
    name: str
    workload: Workload
    original: list[Tensor]
    reference: list[Tensor]
    tolerance: float


class CallCheck:
    """Holds two sets of inputs and their right outputs, in float64 if `use_float64` is set.

    `smallest` is the value below which the call's dtypes have no relative precision.
    """

    def __init__(
        self,
        workload: Workload,
        example_outputs: list[Tensor],
        tolerance: float,
        smallest: float,
        use_float64: bool,
    ) -> None:
        self._example, self._smallest = workload, smallest
        inputs = map_tensors(fresh_values, tuple(workload.inputs))
        fresh = dataclasses.replace(workload, inputs=inputs)
        fresh_outputs = [y.clone() for y in tensors_of(call_of(workload.fn, fresh)())]
        self._samples = [
            _Sample(name, each, outputs, outputs, tolerance)
            for name, each, outputs in [
                ("fresh inputs", fresh, fresh_outputs),
                ("the example", workload, example_outputs),
            ]
            if all(y.isfinite().all() for y in outputs)
        ]
        if not self._samples:
            raise ValueError("its output is not finite, so nothing can be checked")
        underflows = any(_is_below(y, smallest) for y in fresh_outputs)
        constant = self._worst(fresh_outputs, example_outputs) <= _BLIND_SHARE * tolerance
        self.is_blind = underflows or constant  # A wrong plan might then pass.
        # A deep model can magnify rounding, and a candidate may be about as far from float64 as
        # the original is. If that is too far for a useful check, it must match the original.
        self.reference_name, self.is_chaotic = "original", False
        if use_float64 and (exact := self._in_float64()):
            pairs = [*zip(self._samples, exact, strict=True)]
            own_error = max(self._worst(sample.original, truth) for sample, truth in pairs)
            if widened := widened_tolerance(tolerance, own_error):
                self.reference_name = "float64"
                self._samples = [s._replace(reference=it, tolerance=widened) for s, it in pairs]
            else:
                self.is_chaotic = True
        self.tolerance = self._samples[0].tolerance

    def error(self, tuned: Callable[..., Any]) -> float:
        """Returns the relative error, or raises `WrongResult` if the outputs are not acceptable."""
        # All the calls come first, since a later call must not overwrite an earlier one's outputs.
        results = [tensors_of(call_of(tuned, sample.workload)()) for sample in self._samples]
        errors = []
        for sample, outputs in zip(self._samples, results, strict=True):
            if [(y.shape, y.dtype) for y in outputs] != [
                (y.shape, y.dtype) for y in sample.original
            ]:
                raise WrongResult("its outputs have other shapes or types")
            errors.append(self._worst(outputs, sample.reference))
            if not errors[-1] <= sample.tolerance:
                raise WrongResult(
                    f"relative error {errors[-1]:.2g} on {sample.name}, "
                    f"tolerance {sample.tolerance:.2g}"
                )
        return max(errors)

    def _in_float64(self) -> list[list[Tensor]] | None:
        try:
            fn = copy_module(self._example.fn)
            wide = [
                in_dtype(dataclasses.replace(s.workload, fn=fn), torch.float64)
                for s in self._samples
            ]
            return [tensors_of(call_of(each.fn, each)()) for each in wide]
        except torch.AcceleratorError:
            raise
        except Exception:  # Some ops have no float64 kernel.
            return None

    def _worst(self, outputs: list[Tensor], reference: list[Tensor]) -> float:
        errors = [
            relative_error(output, truth, self._smallest)
            for output, truth in zip(outputs, reference, strict=True)
        ]
        return float(torch.tensor(errors).max())  # Unlike Python's max, this keeps a NaN.


def _is_below(output: Tensor, size: float) -> bool:
    return output.is_floating_point() and bool(output.double().square().mean().sqrt() < size)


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
