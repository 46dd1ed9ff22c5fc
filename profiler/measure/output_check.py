"""Decides whether a case's figures may be reported, from its outputs and its kernels."""

from collections.abc import Sequence

import torch

from profiler.backends.interface import Target
from profiler.measure.accuracy import CheckResult, compare_outputs, recheck_against_float64
from profiler.measure.case_spec import CaseSpec
from profiler.runs.records import Case
from profiler.workload.building import build_workload, in_dtype, resident_tensors, seed
from profiler.workload.passes import checked_tensors
from profiler.workload.scenario import Variant


def check_outputs(
    outputs: list[torch.Tensor], spec: CaseSpec, allowed_dtype: str | None
) -> CheckResult:
    """Compares the outputs of a warmed call, which is what was timed, with a fresh eager build's.

    `allowed_dtype` is a lower precision that tuning was allowed to use.
    """
    float64 = spec.loaded.scenario.check_in_float64
    expected, dtypes = _reference_outputs(spec, float64)
    if allowed_dtype:
        dtypes.add(getattr(torch, allowed_dtype))
    tf32 = spec.device.type == "cuda" and spec.environment.any_tf32
    result = compare_outputs(outputs, expected, dtypes, tf32, float64)
    if not (result.failure and result.relative_error and spec.loaded.is_user_model):
        return result
    try:
        exact, _ = _reference_outputs(spec, float64=True)
    except torch.AcceleratorError:
        raise
    except Exception:  # Some ops have no float64 kernel.
        return result
    return recheck_against_float64(result, outputs, expected, exact)


def check_required_kernels(case: Case, must_run: Sequence[str]) -> str | None:
    """Returns the reason for failing the case, if its trace lacks a kernel that it must run."""
    for name in must_run:
        if not any(name in row.name for row in case.kernels):
            ran = ", ".join(row.label for row in case.kernels[:3]) or "nothing"
            return f"it must run {name}, but its trace shows {ran}"
    return None


def _reference_outputs(
    spec: CaseSpec, float64: bool
) -> tuple[list[torch.Tensor], set[torch.dtype]]:
    """Returns the outputs of a fresh build, and the dtypes that the workload computes in."""
    workload = build_workload(spec.loaded.scenario, Variant(), spec.params, spec.device)
    dtypes = {tensor.dtype for tensor in resident_tensors(workload)}
    if workload.autocast:
        dtypes.add(workload.autocast)
    if float64:
        workload = in_dtype(workload, torch.float64)
    call = spec.reference_backend.prepare(workload, Target(spec.device)).call
    seed()
    return checked_tensors(call()), dtypes
