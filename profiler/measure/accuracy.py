"""The accuracy check that variants, rewritten layers and whole plans share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from profiler.workload.building import name_of_dtype

# These limit the relative error. Each is well above the rounding of a hundred layers in its dtype.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 5e-3
# A deep model can magnify rounding. An output may then be this many times as far from float64 as
# eager's own output is.
ROUNDING_MARGIN = 3
# A wider check would pass wrong results, so a tolerance grows by at most this factor, to this size.
_MAX_WIDENING, MAX_TOLERANCE = 10, 0.1
_MAX_EAGER_ERROR = 0.2  # If eager is further than this from float64, rounding is not the cause.
_CHUNK_ELEMENTS = 1 << 24  # Only this many elements are widened to 64 bits at a time.


@dataclass(frozen=True)
class CheckResult:
    """The outputs passed the check unless `failure` is set."""

    failure: str | None = None
    relative_error: float | None = None
    tolerance: float | None = None
    warning: str | None = None
    only_dtypes_differ: bool = False


def tolerance_of(dtype: torch.dtype, tf32: bool) -> float:
    """Returns the relative error that rounding in this dtype can explain. Integers get none."""
    dtype = dtype.to_real() if dtype.is_complex else dtype
    return _TF32_TOLERANCE if tf32 and dtype == torch.float32 else _TOLERANCES.get(dtype, 0.0)


def widened_tolerance(tolerance: float, eager_error: float) -> float | None:
    """Returns the tolerance against float64 for a model whose own error is `eager_error`.

    Returns None if that would be too wide to catch a wrong result.
    """
    widened = max(ROUNDING_MARGIN * eager_error, tolerance)
    return widened if widened <= min(_MAX_WIDENING * tolerance, MAX_TOLERANCE) else None


def smallest_normal(dtypes: Iterable[torch.dtype]) -> float:
    """Returns the size below which these dtypes underflow. Only float16's is ever reached."""
    return torch.finfo(torch.float16).tiny if torch.float16 in dtypes else 0


def relative_error(output: torch.Tensor, reference: torch.Tensor, smallest: float = 0) -> float:
    """Returns ‖output − reference‖₂ ÷ ‖reference‖₂, computed in 64 bits.

    Rounding errors do not shrink with values below `smallest`, so the reference counts as at least
    that large.
    """
    wide = torch.complex128 if reference.is_complex() else torch.float64
    difference = size = 0.0
    chunks = (tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (output, reference))
    for a, b in zip(*chunks, strict=True):
        a, b = a.to(b.device, wide), b.to(wide)
        difference = math.hypot(difference, float(torch.linalg.vector_norm(a - b)))
        size = math.hypot(size, float(torch.linalg.vector_norm(b)))
    if size := max(size, smallest * reference.numel() ** 0.5):
        return difference / size
    return math.inf if difference else 0.0


def compare_outputs(
    outputs: list[torch.Tensor],
    reference: list[torch.Tensor],
    dtypes: set[torch.dtype],
    tf32: bool,
    reference_in_float64: bool,
) -> CheckResult:
    """Checks outputs against eager's, at the tolerance of the coarsest dtype that is involved."""
    if not reference:
        return CheckResult("the workload returns no tensor, so nothing can be checked")
    same_dtypes = reference_in_float64 or [t.dtype for t in outputs] == [t.dtype for t in reference]
    if not (same_dtypes and _same_shapes(outputs, reference)):
        return CheckResult(
            f"it returns {_describe(outputs)}, where eager returns {_describe(reference)}",
            only_dtypes_differ=_same_shapes(outputs, reference),
        )
    if not all(bool(torch.isfinite(tensor).all()) for tensor in outputs):
        return CheckResult("its output is not finite; scale the inputs or weights down")
    if not all(bool(torch.isfinite(tensor).all()) for tensor in reference):
        return CheckResult("eager's output is not finite, so this one cannot be checked")
    tolerance = max(tolerance_of(dtype, tf32) for dtype in dtypes | {t.dtype for t in reference})
    smallest = smallest_normal(dtypes | {t.dtype for t in outputs})
    error = max(relative_error(a, b, smallest) for a, b in zip(outputs, reference, strict=True))
    if error <= tolerance:
        all_zeros = not any(_exceeds(tensor, tolerance * smallest) for tensor in reference)
        warning = "The output is all zeros, so its check says little. Try real weights or inputs."
        return CheckResult(None, error, tolerance, warning if all_zeros else None)
    expected = "a fresh eager call's in float64" if reference_in_float64 else "a fresh eager call's"
    return CheckResult(
        f"its output differs from {expected}: relative error {error:.2g}, tolerance {tolerance:g}",
        error if math.isfinite(error) else None,
        tolerance,
    )


def recheck_against_float64(
    failed: CheckResult,
    outputs: list[torch.Tensor],
    eager: list[torch.Tensor],
    exact: list[torch.Tensor],
) -> CheckResult:
    """Excuses a failed check, with a warning, if eager is about as far from float64 as it is.

    If eager is so far off that no check can tell right from wrong, the result has no tolerance.
    """
    if not _same_shapes(outputs, exact):
        return failed
    errors = [
        (relative_error(output, truth), relative_error(eager_output, truth))
        for output, eager_output, truth in zip(outputs, eager, exact, strict=True)
    ]
    for error, eager_error in errors:
        allowed = max(ROUNDING_MARGIN * eager_error, failed.tolerance or 0)
        if not (error <= allowed and eager_error < _MAX_EAGER_ERROR):
            return failed
    error, eager_error = max(errors)
    figures = f"its output is {error:.2g} from float64's, and eager's is {eager_error:.2g}"
    remedy = "For a tighter check, use real weights, or float32 with --tf32 off."
    if tolerance := widened_tolerance(failed.tolerance or 0, eager_error):
        warning = f"This model magnifies rounding: {figures}. {remedy}"
        return CheckResult(None, error, tolerance, warning)
    warning = f"It could not be checked, since the model magnifies rounding: {figures}. {remedy}"
    return CheckResult(None, failed.relative_error, None, warning)


def _exceeds(tensor: torch.Tensor, limit: float) -> bool:
    return bool((tensor.abs() > limit if tensor.is_floating_point() else tensor).any())


def _same_shapes(a: list[torch.Tensor], b: list[torch.Tensor]) -> bool:
    return [tensor.shape for tensor in a] == [tensor.shape for tensor in b]


def _describe(tensors: list[torch.Tensor]) -> str:
    return ", ".join(f"{name_of_dtype(t.dtype)}{list(t.shape)}" for t in tensors) or "no tensor"
