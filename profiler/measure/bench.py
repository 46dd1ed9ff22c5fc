"""Measures one case after another in this process, and tells how a bad one ended."""

import dataclasses
import gc
import hashlib
import traceback
import warnings
from collections.abc import Callable

import torch

from profiler.errors import summarise
from profiler.measure import capture, environment, memory, timing
from profiler.measure.gpu_health import GpuHealth
from profiler.measure.messages import Outcome, Plan, Request
from profiler.measure.planning import plan_cases
from profiler.measure.trial import BUILDING, PREPARING, WARMING, Trial
from profiler.runs.records import EAGER, Case, Job
from profiler.workload.loading import find_scenario, load_scenario
from profiler.workload.scenario import Skip


class Bench:
    """The flags are fixed for its life, so no case meets a cuDNN plan made under other flags."""

    def __init__(self, job: Job) -> None:
        warnings.filterwarnings(
            "ignore", r"`torch\.jit\.\w+` is deprecated|.*Profiler clears events"
        )
        settings, file = job.settings, find_scenario(job.source)
        self._device = device = environment.choose_device(settings.device)
        self._health = GpuHealth(device) if device.type == "cuda" else None
        if self._health:
            torch.cuda.set_device(device)
        memory.guard_host_memory(device)
        # Before the file, in case it runs something as it loads; and after, to overrule it.
        environment.apply_settings(settings)
        self._loaded = load_scenario(file)
        environment.apply_settings(settings)
        self._flags = environment.current_flags()
        pace = timing.SWEEP_PACE if job.sweep else timing.Pace()
        self._pace = dataclasses.replace(pace, most=settings.max_time or pace.most)
        driver = self._health.driver if self._health else None
        self.plan = Plan(
            environment.describe_environment(device, driver, settings.cold),
            environment.device_uuid(device),
            hashlib.sha256(file.read_bytes()).hexdigest(),
            self._loaded.scenario.baseline,
            plan_cases(job, self._loaded, on_gpu=device.type == "cuda"),
        )
        gc.freeze()  # or each collection walks all of torch

    def measure(self, request: Request, on_stage: Callable[[str], None]) -> Outcome:
        variant = self._loaded.variants[request.variant]
        device = torch.device("cpu") if variant.on_cpu else self._device
        case = Case(
            params=request.params,
            variant=request.variant,
            status="ok",
            device=str(device),
            device_name=environment.device_name(device),
            device_uuid=environment.device_uuid(device),
        )
        if variant.needs_cuda and device.type != "cuda":
            return Outcome(case.without_figures("skipped", "it needs a CUDA device"), built=False)
        stages = []

        def enter(stage: str) -> None:
            stages.append(stage)
            on_stage(stage)

        health = self._health if device.type == "cuda" else None
        try:
            outcome = Trial(
                case, self._loaded, device, self.plan.environment, self._pace, enter, health
            ).run(request.trace)
            outcome.spent = not capture.profiler_can_detach(device)
        except Skip as skip:
            outcome = Outcome(case.without_figures("skipped", str(skip)), built=False)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            outcome = self._after_error(case, error, stages[-1])
        if changed := [k for k, v in environment.current_flags().items() if v != self._flags[k]]:
            reason = f"the scenario changed {', '.join(changed)} as it ran; set that at its top"
            return Outcome(case.without_figures("failed", reason), spent=True)
        gc.collect()
        if self._device.type == "cuda" and not outcome.spent:
            torch.cuda.empty_cache()
        return outcome

    def _after_error(self, case: Case, error: BaseException, stage: str) -> Outcome:
        """A variant that will not start is skipped. Anything else that goes wrong is a failure."""
        reason, built = summarise(error, self._loaded.path), stage != BUILDING
        if memory.is_out_of_memory(error):
            reason = f"out of memory on {case.device} while {stage}; try smaller sizes with --set"
            return Outcome(case.without_figures("failed", reason), built)
        run_as = self._loaded.variants[case.variant].run_as
        unfinished_capture = run_as == "cuda_graph" and stage == PREPARING
        faulted = isinstance(error, torch.AcceleratorError) and not unfinished_capture
        cannot_start = case.variant != EAGER and stage in (PREPARING, WARMING) and not faulted
        case = case.without_figures("skipped" if cannot_start else "failed", reason)
        spent = faulted or unfinished_capture or stage not in (BUILDING, PREPARING, WARMING)
        return Outcome(case, built, spent)
