"""Decides what an exception means for a case, and for the process that ran it."""

import os
import re

import torch

from profiler.errors import InputError, summarise
from profiler.jobs.memory.failure import explain_out_of_memory
from profiler.jobs.memory.largest_batch import largest_batch
from profiler.jobs.protocol import CaseResult
from profiler.measure.case import Stage
from profiler.measure.case_spec import CaseSpec
from profiler.runs.records import EAGER, Case
from profiler.workload.building import build_workload, is_out_of_memory
from profiler.workload.input_errors import EagerFailure, find_eager_failure
from profiler.workload.scenario import Variant

_STARTING_STAGES = (Stage.PREPARING, Stage.WARMING_UP)
# Compilers and the profiler pass the system's error on as text.
_DISK_FULL = re.compile(
    "No space left|quota exceeded|File too large|No usable temporary directory|Failed to save trace"
)


def result_of_error(case: Case, spec: CaseSpec, error: BaseException, stage: Stage) -> CaseResult:
    """Skips a variant that cannot start, and fails the case for anything else that went wrong."""
    built = stage != Stage.BUILDING
    if isinstance(error, InputError):
        return CaseResult(case.without_figures("failed", str(error)), built)
    if _DISK_FULL.search(str(error)):
        folder = os.environ.get("TMPDIR", "the temporary folder")
        case = case.without_figures(
            "failed", f"while {stage}, {folder} was full; free some space, or set TMPDIR"
        )
        case.disk_full = True
        return CaseResult(case, needs_restart=True)
    if is_out_of_memory(error):
        return _out_of_memory(case, spec, error, stage)

    unusable_backend = spec.backend.failure_needs_restart and stage == Stage.PREPARING
    device_fault = isinstance(error, torch.AcceleratorError) and not unusable_backend
    could_not_start = stage in _STARTING_STAGES and not device_fault
    if could_not_start and spec.loaded.is_user_model and (failure := _eager_failure(spec)):
        # Even an eager call fails, so the fault is in the input and not in the variant.
        restart = unusable_backend or isinstance(failure.error, torch.AcceleratorError)
        case = case.without_figures("failed", failure.message)
        return CaseResult(case, built=False, needs_restart=restart)
    skipped = could_not_start and case.variant != EAGER
    reason = summarise(error, spec.loaded.path)
    case = case.without_figures("skipped" if skipped else "failed", reason)
    # An error after warm-up may have left the profiler running.
    after_warmup = stage not in (Stage.BUILDING, *_STARTING_STAGES)
    return CaseResult(case, built, needs_restart=device_fault or unusable_backend or after_warmup)


def _out_of_memory(case: Case, spec: CaseSpec, error: BaseException, stage: Stage) -> CaseResult:
    loaded, built = spec.loaded, stage != Stage.BUILDING
    remedy = (
        "a smaller input or a 16-bit dtype" if loaded.is_user_model else "smaller sizes with --set"
    )
    case = case.without_figures(
        "failed", f"out of memory on {case.device} while {stage}; try {remedy}"
    )
    if not (finding := explain_out_of_memory(error)):
        return CaseResult(case, built)
    case.reason = f"{case.reason}. {finding.message.removesuffix('.')}"
    case.findings = [finding]
    # After the warm-up, the call itself is known to fit.
    is_too_large = stage in (Stage.BUILDING, *_STARTING_STAGES) and (
        case.variant == EAGER or not built
    )
    if is_too_large and loaded.batch and (at_batch := loaded.at_batch):
        _drop_frames(error)
        try:
            case.largest_batch = largest_batch(
                lambda batch: build_workload(at_batch(batch), Variant(), spec.params, spec.device),
                loaded.batch,
                finding.size_bytes or 0,
                spec.device,
            )
        except torch.AcceleratorError:
            return CaseResult(case, built, needs_restart=True)
    if case.largest_batch == 0:
        case.reason += ". Even a batch of 1 does not seem to fit"
    elif case.largest_batch:
        case.reason += (
            f". The largest batch that fits is about {case.largest_batch:,} (an estimate)"
        )
    return CaseResult(case, built)


def _drop_frames(error: BaseException | None) -> None:
    """Frees the failed call's tensors. A frame that is only cleared still keeps its closure."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _eager_failure(spec: CaseSpec) -> EagerFailure | None:
    try:
        workload = build_workload(spec.loaded.scenario, Variant(), spec.params, spec.device)
    except Exception:
        return None
    return find_eager_failure(workload, spec.loaded.path)
