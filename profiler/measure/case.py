"""Takes one case through its stages: build, prepare, warm up, time, trace and check."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from time import perf_counter, time

import torch

from profiler.backends.interface import Prepared, Target
from profiler.measure import timing
from profiler.measure.accuracy import CheckResult
from profiler.measure.case_spec import CaseSpec
from profiler.measure.collectors.cpu_wait import CpuWait
from profiler.measure.environment import synchronise
from profiler.measure.inspection import Inspector
from profiler.measure.new_shape import new_shape_seconds
from profiler.measure.output_check import check_outputs, check_required_kernels
from profiler.runs.records import BUSY_WAIT_SHARE, Case
from profiler.runs.tuning import Allowed
from profiler.workload.building import build_workload

_MAX_REPEAT_S = 1  # More samples would add little, since processes differ by more than they do.


class Stage(StrEnum):
    """The stages of a case, in order. The values are shown in progress lines and in errors."""

    BUILDING = "building"
    PREPARING = "preparing"
    WARMING_UP = "warming up"
    TIMING = "timing"
    TRACING = "capturing a trace"
    CHECKING = "checking the output"
    NEW_SHAPE = "trying another batch size"


def measure_case(
    case: Case, spec: CaseSpec, on_stage: Callable[[Stage], None]
) -> tuple[Case, dict[str, bytes]]:
    """Fills in the case's figures, and returns it with the files for the run folder.

    A case whose output is wrong comes back as failed. Any other fault is raised.
    """
    loaded, device = spec.loaded, spec.device
    on_stage(Stage.BUILDING)
    workload = build_workload(loaded.scenario, spec.variant, spec.params, device)
    inspector = Inspector(case, spec, workload)
    with torch.set_grad_enabled(workload.pass_ is not None):
        on_stage(Stage.PREPARING)
        synchronise(device)
        start = perf_counter()
        prepared = spec.backend.prepare(workload, Target(device, may_trace=loaded.is_user_model))
        _time(case, spec, prepared, perf_counter() - start, on_stage)

        on_stage(Stage.TRACING)
        with tempfile.TemporaryDirectory() as scratch:
            trace_file = Path(scratch, spec.trace_name)
            outputs = inspector.inspect(prepared, trace_file)
            files = {spec.trace_name: trace_file.read_bytes(), **prepared.files}

        on_stage(Stage.CHECKING)
        if prepared.tuning and prepared.is_checked:
            check = CheckResult(None, prepared.tuning.relative_error)
        else:
            allowed = Allowed.of(prepared.tuning.allow if prepared.tuning else None)
            check = check_outputs(outputs, spec, allowed.dtype)
        if check.only_dtypes_differ and prepared.why_other_dtypes:
            return case.without_figures("skipped", prepared.why_other_dtypes), {}
        failure = check.failure or check_required_kernels(case, workload.must_run)

        by_default = loaded.is_user_model and not spec.backend.slow_to_recompile
        fn = prepared.shape_generic_fn
        if (by_default or spec.settings.recompile) and fn is not None and not failure:
            on_stage(Stage.NEW_SHAPE)
            case.new_shape_us = _microseconds(new_shape_seconds(fn, workload, device))
    if check.warning:
        case.warnings.append(check.warning)
    case.workspace_bytes, case.proved = workload.workspace_bytes, list(workload.must_run)
    case.tuning, case.trace = prepared.tuning, spec.trace_name
    case.notes = [*prepared.notes, *case.notes]
    if failure:
        case, files = case.without_figures("failed", failure), {}
    case.relative_error, case.tolerance = check.relative_error, check.tolerance
    return case, files


def time_again(case: Case, spec: CaseSpec, on_stage: Callable[[Stage], None]) -> Case:
    """Only times a case that another process has measured and checked."""
    on_stage(Stage.BUILDING)
    workload = build_workload(spec.loaded.scenario, spec.variant, spec.params, spec.device)
    if spec.settings.max_time is None:
        max_time_s = min(spec.limits.max_time_s, _MAX_REPEAT_S)
        spec = replace(spec, limits=replace(spec.limits, max_time_s=max_time_s))
    with torch.set_grad_enabled(workload.pass_ is not None):
        on_stage(Stage.PREPARING)
        target = Target(spec.device, may_trace=spec.loaded.is_user_model)
        _time(case, spec, spec.backend.prepare(workload, target), 0, on_stage)
    return case


def call_for_counters(spec: CaseSpec) -> None:
    """Warms a case up, and makes one call while CUDA's profiling switch is on."""
    workload = build_workload(spec.loaded.scenario, spec.variant, spec.params, spec.device)
    with torch.set_grad_enabled(workload.pass_ is not None):
        target = Target(spec.device, may_trace=spec.loaded.is_user_model)
        call = spec.backend.prepare(workload, target).call
        timing.warm_up(call, spec.device, spec.limits)
        with torch.cuda.profiler.profile() if spec.device.type == "cuda" else nullcontext():
            call()
            synchronise(spec.device)


def _time(
    case: Case,
    spec: CaseSpec,
    prepared: Prepared,
    prepare_time_s: float,
    on_stage: Callable[[Stage], None],
) -> None:
    on_stage(Stage.WARMING_UP)
    warmup = timing.warm_up(prepared.call, spec.device, spec.limits)
    on_stage(Stage.TIMING)
    wait, started = CpuWait(), time()
    times = timing.time_calls(prepared.call, spec.device, warmup, spec.limits, spec.settings.cold)
    waited = wait.share()
    case.warnings = timing.timing_warnings(warmup, times)
    if spec.gpu_health:
        case.warnings += spec.gpu_health.warnings()
        case.gpu_shared = spec.gpu_health.had_busy_neighbour(since=started)
    if prepared.prepare_time_s is not None:
        prepare_time_s = prepared.prepare_time_s
    case.median_us, case.iqr_us = _microseconds(times.median_s), _microseconds(times.iqr_s)
    case.samples, case.steady = times.samples, times.steady
    case.host_us = _microseconds(warmup.host_s) if spec.device.type == "cuda" else None
    case.first_call_us = _microseconds(prepare_time_s + warmup.first_call_s)
    case.specialise_us = _microseconds(warmup.jit_calls_s)
    case.warmup_calls, case.process_medians_us = warmup.calls, [times.median_s * 1e6]
    if waited is not None:
        case.cpu_wait_shares = [waited]
        if waited >= BUSY_WAIT_SHARE and case.depends_on_host:
            case.warnings.append(
                f"Its threads waited for a core for {min(waited, 1):.0%} of the timing, so the "
                "median may be too high. Stop other work, or lower --threads."
            )


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1e6
