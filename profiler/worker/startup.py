"""Sets a worker process up for a job: its device, its flags, and what it will measure."""

import gc
import logging

import torch

from profiler.measure import environment, memory
from profiler.measure.bench import Bench, Tuner, ignore_expected_warnings
from profiler.measure.gpu_health import GpuHealth
from profiler.runs.records import Job
from profiler.workload.building import seed
from profiler.workload.input_text import parse_inputs
from profiler.workload.layers import layer_subject
from profiler.workload.loading import Loaded, find_scenario, load_scenario
from profiler.workload.models import model_subject
from profiler.workload.subject import load_subject


def start_bench(job: Job) -> Bench:
    ignore_expected_warnings()
    log = logging.getLogger("fuseprof")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    device = environment.choose_device(job.settings.device)
    health = GpuHealth(device) if device.type == "cuda" else None
    if health:
        torch.cuda.set_device(device)
    memory.guard_host_memory(device)
    # Before the file, in case it runs something as it loads; and after, to overrule it.
    environment.apply_settings(job.settings)
    loaded = _load(job)
    environment.apply_settings(job.settings)
    tuner: Tuner | None = None
    if job.settings.tune:
        from profiler.tuning.variant import prepare_tuned as tuner
    bench = Bench(job, loaded, device, health, tuner)
    gc.freeze()  # or each collection walks all of torch
    return bench


def _load(job: Job) -> Loaded:
    if job.kind == "scenario":
        return load_scenario(find_scenario(job.source))
    seed()
    inputs = parse_inputs(job.inputs)
    subject = (layer_subject if job.kind == "layer" else model_subject)(job.source, inputs)
    return load_subject(subject, inputs)
