"""Sets a worker process up for a job: its device, its flags and its scenario."""

import gc
import logging
import resource
from contextlib import suppress
from pathlib import Path

import torch

from profiler.jobs.case_runner import CaseRunner
from profiler.jobs.memory.room import host_bytes
from profiler.measure import environment
from profiler.measure.collectors.gpu_health import GpuHealth
from profiler.runs.records import Job
from profiler.torch_compat import ignore_expected_warnings
from profiler.workload.building import seed
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.model_scenario import model_scenario
from profiler.workload.sources.input_text import parse_inputs
from profiler.workload.sources.layer import load_layers
from profiler.workload.sources.model import load_model
from profiler.workload.sources.scenario_file import find_scenario, load_scenario
from profiler.workload.training import with_backward


def set_up_runner(job: Job) -> CaseRunner:
    """Configures this whole process for the job, and loads the job's scenario."""
    ignore_expected_warnings()
    log = logging.getLogger("fuseprof")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    device, gpu_health = environment.choose_device(job.settings.device), None
    if device.type == "cuda":
        gpu_health = GpuHealth(device)
        torch.cuda.set_device(device)
    _limit_host_memory(device)
    # The settings are applied before loading, in case the user's file runs something at once,
    # and again afterwards, since the command line overrules flags that the file sets.
    environment.apply_settings(job.settings)
    loaded = _load(job)
    environment.apply_settings(job.settings)
    runner = CaseRunner(job, loaded, device, gpu_health)
    gc.freeze()  # Otherwise every later collection would walk all of torch's objects.
    return runner


def _load(job: Job) -> LoadedScenario:
    if job.kind == "scenario":
        loaded = load_scenario(find_scenario(job.local_source))
        is_step = job.values.get("pass") == ["forward_backward"]
        return with_backward(loaded) if is_step and "pass" not in loaded.parameters else loaded
    seed()
    inputs = parse_inputs(job.inputs)
    if job.kind == "layer":
        return model_scenario(load_layers(job.local_source, inputs), inputs)
    model = load_model(job.local_source, inputs, job.method)
    return model_scenario(model, inputs or model.usual_inputs)


def _limit_host_memory(device: torch.device) -> None:
    """On Linux, makes a case that is too large fail cleanly, or be the first process killed."""
    with suppress(OSError, ValueError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if device.type == "cuda":  # CUDA maps far more address space than it uses.
        return
    with suppress(OSError, KeyError, ValueError):
        sizes, (soft, hard) = host_bytes(), resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            most = sizes["MemAvailable"] + sizes["VmData"]
            resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
