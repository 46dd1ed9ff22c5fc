"""Measures a job's cases one after another in this process, and turns faults into results."""

import dataclasses
import gc
import hashlib
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch

from profiler.backends import all_backends
from profiler.backends.interface import Backend
from profiler.jobs.case_failure import result_of_error
from profiler.jobs.planning import available_variants, plan_cases
from profiler.jobs.protocol import CaseRequest, CaseResult, Progress, Ready
from profiler.measure import environment
from profiler.measure.case import Stage, call_for_counters, measure_case, time_again
from profiler.measure.case_spec import CaseSpec
from profiler.measure.collectors.gpu_health import GpuHealth
from profiler.measure.collectors.trace import tracing_slows_process
from profiler.measure.timing import SWEEP_LIMITS, TimingLimits
from profiler.runs.records import EAGER, Case, Job
from profiler.runs.tuning import Try
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.scenario import Skip

OnProgress = Callable[[Progress], None]

_LOG = logging.getLogger("fuseprof")
_COUNTED_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:-1]; from profiler.jobs.counted_call import main; main()"
)


class CaseRunner:
    """Runs cases under one set of backend flags, since cuDNN keeps its plans when flags change."""

    def __init__(
        self, job: Job, loaded: LoadedScenario, device: torch.device, gpu_health: GpuHealth | None
    ) -> None:
        self._job, self._settings, self._loaded = job, job.settings, loaded
        self._device, self._gpu_health = device, gpu_health
        self._variants = available_variants(job, loaded.scenario)
        self._flags = environment.current_flags()
        self._limits = SWEEP_LIMITS if job.sweep else TimingLimits()
        if job.settings.max_time:
            self._limits = dataclasses.replace(self._limits, max_time_s=job.settings.max_time)
        driver = gpu_health.driver if gpu_health else None
        notes = loaded.notes
        if self._flags["tf32"] and (cause := environment.why_no_tf32(device)):
            notes = [*notes, f"TF32 is off, since {cause}."]
        self.ready = Ready(
            environment=environment.describe_environment(device, driver, job.settings.cold),
            device_uuid=environment.device_uuid(device),
            source_sha256=_sha256(loaded.path),
            baseline=loaded.scenario.baseline,
            notes=notes,
            cases=plan_cases(job, loaded, self._variants, on_gpu=device.type == "cuda"),
        )

    def measure(self, request: CaseRequest, on_progress: OnProgress) -> CaseResult:
        """Measures one case. A case that cannot be measured is returned as skipped or failed."""
        spec = self._spec(request, on_progress)
        case = Case(
            params=request.params,
            variant=request.variant,
            status="ok",
            device=str(spec.device),
            device_name=environment.device_name(spec.device),
            device_uuid=environment.device_uuid(spec.device),
        )
        if spec.variant.needs_cuda and spec.device.type != "cuda":
            return CaseResult(
                case.without_figures("skipped", "it needs a CUDA device"), built=False
            )
        stages = []

        def on_stage(stage: Stage) -> None:
            stages.append(stage)
            on_progress(Progress(stage.value))

        try:
            if request.repeat:
                result = CaseResult(time_again(case, spec, on_stage))
            else:
                case, files = measure_case(case, spec, on_stage)
                restart = tracing_slows_process(spec.device)
                result = CaseResult(case, files=files, needs_restart=restart)
        except Skip as skip:
            result = CaseResult(case.without_figures("skipped", str(skip)), built=False)
        except (Exception, SystemExit) as error:
            _LOG.info("%s raised:", request.variant, exc_info=True)
            result = result_of_error(case, spec, error, stages[-1])
        flags = environment.current_flags()
        if changed := [name for name in flags if flags[name] != self._flags[name]]:
            reason = f"the scenario changed {', '.join(changed)} as it ran; set that at its top"
            return CaseResult(case.without_figures("failed", reason), needs_restart=True)
        gc.collect()
        if self._device.type == "cuda" and not result.needs_restart:
            torch.cuda.empty_cache()
        return result

    def call_once(self, request: CaseRequest) -> None:
        """Makes one warmed call of a case, for a profiler that runs this process."""
        call_for_counters(self._spec(request, lambda progress: None))

    def _rerun(self, request: CaseRequest, plan: str | None) -> tuple[list[str], bytes]:
        again = CaseRequest(request.params, request.variant, repeat=1, plan=plan)
        program = [sys.executable, "-c", _COUNTED_PROGRAM, *sys.path]
        return program, msgspec.json.encode((self._job, again))

    def _spec(self, request: CaseRequest, on_progress: OnProgress) -> CaseSpec:
        variant = self._variants[request.variant]
        device = torch.device("cpu") if variant.on_cpu else self._device
        if request.variant in self._settings.tuned_variants:
            backend = self._tuning_backend(request, on_progress)
        else:
            backend = all_backends()[variant.run_as]
        return CaseSpec(
            loaded=self._loaded,
            params=request.params,
            variant=variant,
            backend=backend,
            reference_backend=all_backends()[EAGER],
            device=device,
            environment=self.ready.environment,
            settings=self._settings,
            limits=self._limits,
            gpu_health=self._gpu_health if device.type == "cuda" else None,
            trace_name=request.trace_name,
            rerun=partial(self._rerun, request),
        )

    def _tuning_backend(self, request: CaseRequest, on_progress: OnProgress) -> Backend:
        # Tuning imports much more of torch, which other runs should not have to wait for.
        from profiler.tuning.search.log import SearchLog
        from profiler.tuning.variant import planned_backend, tuning_backend

        if request.repeat:
            return planned_backend(request.plan)

        def on_step(step: str, time_limit_s: float | None, latest: list[Try]) -> None:
            on_progress(Progress(f"tuning: {step}", time_limit_s, latest))

        return tuning_backend(
            self.ready.environment,
            SearchLog(on_step, request.earlier_tries, request.tuning_elapsed_s),
            allow=self._settings.tuned_variants[request.variant],
            budget_s=self._settings.budget,
            file_name=request.emitted_name,
            also=self._settings.also or (),
            # Under --allow, the package is that of the variant that may use it.
            packages=self._settings.package
            and request.variant == [*self._settings.tuned_variants][-1],
        )


def _sha256(file: Path | None) -> str:
    if file is None:
        return hashlib.sha256().hexdigest()
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
