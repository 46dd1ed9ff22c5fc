"""Measures one case after another in this process, and tells how a bad one ended."""

import dataclasses
import gc
import hashlib
import io
import logging
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from profiler.errors import InputError, summarise
from profiler.measure import capture, environment, timing
from profiler.measure.gpu_health import GpuHealth
from profiler.measure.messages import Outcome, Plan, Request, Stage
from profiler.measure.planning import plan_cases
from profiler.measure.trial import BUILDING, PREPARING, WARMING, Trial
from profiler.runs.records import EAGER, Case, Environment, Job, Settings
from profiler.workload.building import build_workload, is_out_of_memory
from profiler.workload.loading import Loaded
from profiler.workload.misfit import misfit
from profiler.workload.scenario import Skip, Variant, Workload
from profiler.workload.variants import Prepared

Tuner = Callable[
    [Settings, Environment, Request, torch.device, Callable[[Stage], None], Workload], Prepared
]

_LOG = logging.getLogger("fuseprof")
_EXPECTED = r"`torch\.jit\.\w+` is deprecated|.*Profiler clears events"


def ignore_expected_warnings() -> None:
    warnings.filterwarnings("ignore", _EXPECTED)


class Bench:
    """The flags are fixed for its life, so no case meets a cuDNN plan made under other flags."""

    def __init__(
        self,
        job: Job,
        loaded: Loaded,
        device: torch.device,
        health: GpuHealth | None,
        tuner: Tuner | None = None,
    ) -> None:
        tuned = dict.fromkeys(job.settings.tuned_variants, Variant(default=False))
        if taken := tuned.keys() & loaded.variants.keys():
            raise InputError(f"--tune adds the variant {min(taken)!r}. Give yours another name.")
        loaded = dataclasses.replace(loaded, variants=loaded.variants | tuned)
        self._settings, self._loaded, self._tuner = job.settings, loaded, tuner
        self._device, self._health = device, health
        self._flags = environment.current_flags()
        pace = timing.SWEEP_PACE if job.sweep else timing.Pace()
        self._pace = dataclasses.replace(pace, most=job.settings.max_time or pace.most)
        self.plan = Plan(
            environment.describe_environment(
                device, health.driver if health else None, job.settings.cold
            ),
            environment.device_uuid(device),
            _digest(loaded.path),
            loaded.scenario.baseline,
            loaded.notes,
            plan_cases(job, loaded, on_gpu=device.type == "cuda"),
        )

    def measure(self, request: Request, on_stage: Callable[[Stage], None]) -> Outcome:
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

        def announce(stage: Stage) -> None:
            stages.append(stage.name)
            on_stage(stage)

        tune = None
        if self._tuner and request.variant in self._settings.tuned_variants:
            given = self._settings, self.plan.environment, request, device, announce
            tune = partial(self._tuner, *given)

        health = self._health if device.type == "cuda" else None
        try:
            outcome = Trial(
                case,
                self._loaded,
                device,
                self.plan.environment,
                self._settings,
                self._pace,
                lambda name: announce(Stage(name)),
                health,
                tune,
            ).run(request.trace)
            outcome.spent = not capture.profiler_can_detach(device)
        except Skip as skip:
            outcome = Outcome(case.without_figures("skipped", str(skip)), built=False)
        except (Exception, SystemExit) as error:
            _LOG.info("%s raised:", request.variant, exc_info=True)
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
        if isinstance(error, InputError):
            return Outcome(case.without_figures("failed", str(error)), built)
        if is_out_of_memory(error):
            remedy = (
                "a smaller input or a 16-bit dtype"
                if self._loaded.brought
                else "smaller sizes with --set"
            )
            reason = f"out of memory on {case.device} while {stage}; try {remedy}"
            return Outcome(case.without_figures("failed", reason), built)
        run_as = self._loaded.variants[case.variant].run_as
        unfinished_capture = run_as == "cuda_graph" and stage == PREPARING
        faulted = isinstance(error, torch.AcceleratorError) and not unfinished_capture
        early = stage in (PREPARING, WARMING) and not faulted
        if self._loaded.brought and early and (found := self._misfit(case)):
            spent = unfinished_capture or isinstance(found[0], torch.AcceleratorError)
            return Outcome(case.without_figures("failed", found[1]), built=False, spent=spent)
        cannot_start = case.variant != EAGER and early
        case = case.without_figures("skipped" if cannot_start else "failed", reason)
        spent = faulted or unfinished_capture or stage not in (BUILDING, PREPARING, WARMING)
        return Outcome(case, built, spent)

    def _misfit(self, case: Case) -> tuple[BaseException, str] | None:
        """Where even an eager call fails, the fault is in the input and not in the variant."""
        loaded = self._loaded
        try:
            eager = build_workload(
                loaded.scenario, loaded.variants[EAGER], case.params, self._device
            )
        except Exception:
            return None
        return misfit(eager, loaded.path)


def _digest(file: Path | None) -> str:
    with file.open("rb") if file else io.BytesIO() as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
