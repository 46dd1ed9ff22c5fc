"""Everything that is needed to measure one case."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from profiler.backends.interface import Backend
from profiler.measure.collectors.gpu_health import GpuHealth
from profiler.measure.timing import TimingLimits
from profiler.runs.records import Environment, Params, Settings
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.scenario import Variant


@dataclass(frozen=True, kw_only=True)
class CaseSpec:
    """What to build, how to execute it, and under which settings to measure it."""

    loaded: LoadedScenario
    params: Params
    variant: Variant
    backend: Backend
    reference_backend: Backend  # This runs the scenario's own build, for the output check.
    device: torch.device
    environment: Environment
    settings: Settings
    limits: TimingLimits
    gpu_health: GpuHealth | None
    trace_name: str
    # Given a tuned case's plan as JSON, this returns a program that calls the case once in another
    # process, and the content of the file that is its last argument.
    rerun: Callable[[str | None], tuple[list[str], bytes]]
