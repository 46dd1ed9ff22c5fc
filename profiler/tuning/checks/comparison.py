"""Compares a call's named tensors with a reference, as closely as the original's rounding allows.

A deep model magnifies rounding, most of all in its gradients. So each tensor may be a few times as
far from the reference as the original's is, but never so far that zeros or the wrong sign would
pass. Gradients that are mostly rounding error are judged together instead, by their direction.
"""

from math import inf, nan
from statistics import fmean, median

import torch
from torch import Tensor

from profiler.measure.accuracy import ROUNDING_MARGIN, relative_error, widened_tolerance

Results = dict[str, Tensor]

_MAX_STEP_TOLERANCE = 0.5
# If the original's error is this many times a gradient's size, that gradient is really zero. A bias
# before a batch norm has one.
_ALL_ROUNDING = 10
_MAX_SIZE_RATIO = 3  # Rounding can turn a gradient, but it hardly changes its length.
_MIN_ALIGNMENT = 0.1  # A smaller mean cosine could be chance.


class WrongResult(Exception):
    """A candidate does not compute what the original does."""


class Comparison:
    """The right results for one set of inputs. `reference` is `original` if there is no better."""

    def __init__(
        self, original: Results, reference: Results, tolerance: float, smallest: float, step: bool
    ) -> None:
        self._kinds, self._smallest = _kinds(original), smallest
        own = {key: self._error(original[key], reference[key]) for key in original}
        # In inference, a model that is too far from the reference must match the original instead.
        if not step and not all(widened_tolerance(tolerance, it) for it in own.values()):
            reference, own = original, dict.fromkeys(own, 0)
        self._reference, self.has_wider_reference = reference, reference is not original
        self._sizes = {key: _norm(each) for key, each in original.items()}
        gradients = [key for key in original if "gradient" in key]
        negligible = tolerance * max((self._sizes[key] for key in gradients), default=0)
        self._tolerances, self._zeros, self._noisy = {}, {}, list[str]()
        for key, error in own.items():
            # With no better reference, only its size can say that a gradient is really zero.
            is_tiny = reference is original and _ALL_ROUNDING * self._sizes[key] < negligible
            if key in gradients and (error > _ALL_ROUNDING or is_tiny):
                self._zeros[key] = max(_ALL_ROUNDING * self._sizes[key], negligible)
            elif ROUNDING_MARGIN * error > _MAX_STEP_TOLERANCE:
                self._noisy.append(key)
            else:
                self._tolerances[key] = max(ROUNDING_MARGIN * error, tolerance)
        self._alignment = self._alignment_of(original)
        # This many tensors are checked for their size alone.
        self.unchecked = 0 if self._alignment >= _MIN_ALIGNMENT else len(self._noisy)
        checked = [*self._tolerances, *([] if self.unchecked else self._noisy)]
        self.can_fail = any(key in gradients or not step for key in checked)

    def error(self, results: Results) -> float:
        """Returns the relative error, or raises `WrongResult` if a tensor is not acceptable.

        That is the median for a training step, and otherwise the largest.
        """
        if _kinds(results) != self._kinds:
            raise WrongResult("its results have other shapes, types or layouts")
        errors = {key: self._error(results[key], self._reference[key]) for key in self._tolerances}
        for key, allowed in (self._tolerances | self._zeros).items():
            if not (error := errors[key] if key in errors else _norm(results[key])) <= allowed:
                raise WrongResult(f"error {error:.2g} in {key}, tolerance {allowed:.2g}")
        for key in self._noisy:
            sizes = self._sizes[key], _norm(self._reference[key])
            least, most = min(sizes) / _MAX_SIZE_RATIO, max(sizes) * _MAX_SIZE_RATIO
            if results[key].numel() > 1 and not least <= _norm(results[key]) <= most:
                raise WrongResult(f"{key} has another size")
            errors[key] = self._error(results[key], self._reference[key])
        if not self.unchecked and not self._alignment_of(results) >= self._alignment / 2:
            raise WrongResult("its gradients point in another direction")
        is_step = any("gradient" in key for key in results)
        return (median if is_step else max)([errors[k] for k in errors if self._sizes[k]] or [0])

    def _error(self, result: Tensor, truth: Tensor) -> float:
        if not (finite := truth.isfinite()).all():  # A mask's minus infinity must stay where it is.
            if not torch.equal(*(it[~finite].double().nan_to_num(1) for it in (result, truth))):
                return inf
            result, truth = result[finite], truth[finite]
        error = relative_error(result, truth, self._smallest)
        return inf if error != error else error

    def _alignment_of(self, results: Results) -> float:
        """Returns the mean cosine between the noisy tensors and their references."""

        def cosine(ours: Tensor, truth: Tensor) -> float:
            dot = float(torch.vdot(ours.flatten().to(truth.dtype), truth.flatten()).real)
            return dot / sizes if (sizes := _norm(ours) * _norm(truth)) else nan

        cosines = [cosine(results[key], self._reference[key]) for key in self._noisy]
        return fmean([it if it == it else 0 for it in cosines] or [1])


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x if x.is_complex() else x.double()))


def _kinds(results: Results) -> dict[str, tuple[object, ...]]:
    """Only an output's strides matter, and a size of 1 has any stride."""
    return {
        key: (x.shape, x.dtype, key.startswith("output") and x.numel() and x.squeeze().stride())
        for key, x in results.items()
    }
