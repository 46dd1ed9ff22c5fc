"""Decides whether a case's figures may stand: by its outputs, and by the kernels that it ran."""

import torch

from profiler.measure.check import Verdict, compare_outputs, second_opinion
from profiler.runs.records import EAGER, Case
from profiler.workload.building import build_workload, in_float64, resident_tensors, seed
from profiler.workload.loading import Loaded
from profiler.workload.passes import checked_tensors
from profiler.workload.variants import prepare


def verify(
    outputs: list[torch.Tensor], loaded: Loaded, case: Case, device: torch.device, tf32: bool
) -> Verdict:
    """The outputs of a warmed call, which is what was timed, against a fresh eager build's."""

    def reference(widened: bool) -> tuple[list[torch.Tensor], set[torch.dtype]]:
        eager = build_workload(loaded.scenario, loaded.variants[EAGER], case.params, device)
        dtypes = {t.dtype for t in resident_tensors(eager)} | {eager.autocast or torch.float64}
        call = prepare(EAGER, in_float64(eager) if widened else eager, device).call
        seed()
        return checked_tensors(call()), dtypes

    widened = loaded.scenario.check_in_float64
    expected, dtypes = reference(widened)
    if case.tuning and case.tuning.allow:
        dtypes.add(getattr(torch, case.tuning.allow))
    verdict = compare_outputs(outputs, expected, dtypes, tf32, widened)
    if not (verdict.problem and verdict.relative_error and loaded.brought):
        return verdict
    try:
        exact, _ = reference(widened=True)
    except torch.AcceleratorError:
        raise
    except Exception:  # not everything runs in float64
        return verdict
    return second_opinion(verdict, outputs, expected, exact)


def missing_kernel(case: Case, parts: list[str]) -> str | None:
    """What is wrong, unless the trace shows each kernel that the scenario insists on."""
    for part in parts:
        if not any(part in row.name for row in case.kernels):
            ran = ", ".join(row.label for row in case.kernels[:3]) or "nothing"
            return f"it must run {part}, but its trace shows {ran}"
    return None
