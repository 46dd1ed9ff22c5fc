"""Compares a variant's outputs with the baseline's."""

import math
from dataclasses import dataclass

import torch

# For the relative error. Each is well above the rounding of a hundred layers in that type.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 5e-3
ROUNDING_MARGIN, MOST_ROUNDING = 3, 0.2
_PIECE = 1 << 24  # elements widened to 64 bits at a time


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    relative_error: float | None = None
    tolerance: float | None = None
    doubt: str | None = None


def compare_outputs(
    outputs: list[torch.Tensor],
    reference: list[torch.Tensor],
    dtypes: set[torch.dtype],
    tf32: bool,
    widened: bool,
) -> Verdict:
    """The tolerance is that of the coarsest type among the outputs and `dtypes`."""
    if not reference:
        return Verdict("the workload returns no tensor, so nothing can be checked")
    if _forms(outputs, typed=not widened) != _forms(reference, typed=not widened):
        return Verdict(f"it returns {_forms(outputs)}, where eager returns {_forms(reference)}")
    if not all(bool(torch.isfinite(tensor).all()) for tensor in outputs):
        return Verdict("its output is not finite; scale the inputs or weights down")
    if not all(bool(torch.isfinite(tensor).all()) for tensor in reference):
        return Verdict("eager's output is not finite, so this one cannot be checked")
    tolerance = max(tolerance_of(dtype, tf32) for dtype in dtypes | {t.dtype for t in reference})
    error = max(map(relative_error, outputs, reference))
    if error <= tolerance:
        empty = not any(tensor.any() for tensor in reference)
        doubt = "The output is all zeros, so its check says little. Try real weights or inputs."
        return Verdict(None, error, tolerance, doubt if empty else None)
    return Verdict(
        f"its output differs from a fresh eager call's{' in float64' * widened}: "
        f"relative error {error:.2g}, tolerance {tolerance:g}",
        error if math.isfinite(error) else None,
        tolerance,
    )


def second_opinion(
    verdict: Verdict,
    outputs: list[torch.Tensor],
    eager: list[torch.Tensor],
    exact: list[torch.Tensor],
) -> Verdict:
    """A deep model can magnify rounding. It passes if eager is about as far from float64."""
    if _forms(outputs, typed=False) != _forms(exact, typed=False):
        return verdict
    errors = [
        (relative_error(output, truth), relative_error(usual, truth))
        for output, usual, truth in zip(outputs, eager, exact, strict=True)
    ]
    least = verdict.tolerance or 0
    if not all(a <= max(ROUNDING_MARGIN * b, least) and b < MOST_ROUNDING for a, b in errors):
        return verdict
    ours, theirs = max(errors)
    doubt = (
        f"This model magnifies rounding: its output is {ours:.2g} from float64's, and eager's is "
        f"{theirs:.2g}. For a tighter check, use float32 with --tf32 off."
    )
    return Verdict(
        None,
        verdict.relative_error,
        max((ROUNDING_MARGIN + 1) * theirs, verdict.relative_error or 0),
        doubt,
    )


def _forms(tensors: list[torch.Tensor], typed: bool = True) -> str:
    forms = (f"{str(t.dtype).removeprefix('torch.') * typed}{list(t.shape)}" for t in tensors)
    return ", ".join(forms) or "no tensor"


def tolerance_of(dtype: torch.dtype, tf32: bool) -> float:
    dtype = dtype.to_real() if dtype.is_complex else dtype
    return _TF32_TOLERANCE if tf32 and dtype == torch.float32 else _TOLERANCES.get(dtype, 0.0)


def relative_error(output: torch.Tensor, reference: torch.Tensor) -> float:
    wide = torch.complex128 if reference.is_complex() else torch.float64
    difference = size = 0.0
    for a, b in zip(
        output.reshape(-1).split(_PIECE), reference.reshape(-1).split(_PIECE), strict=True
    ):
        a, b = a.to(b.device, wide), b.to(wide)
        difference = math.hypot(difference, float(torch.linalg.vector_norm(a - b)))
        size = math.hypot(size, float(torch.linalg.vector_norm(b)))
    return difference / size if size else math.inf if difference else 0.0
