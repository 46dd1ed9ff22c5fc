"""Runs a job in the caller's own process, for the Python API."""

from contextlib import ExitStack
from pathlib import Path

import torch

from profiler.errors import InputError
from profiler.jobs.caller_state import preserve_process_state, preserve_tensors
from profiler.jobs.case_runner import CaseRunner
from profiler.jobs.manager import new_run
from profiler.measure.collectors.gpu_health import GpuHealth
from profiler.runs.folder import create_folder, save_file, save_run, tidy_folder
from profiler.runs.records import Job, Run
from profiler.runs.relations import relate
from profiler.workload.model_scenario import model_scenario
from profiler.workload.user_model import UserModel


def measure_in_process(job: Job, model: UserModel, device: torch.device, out: Path | None) -> Run:
    """Measures every case, and leaves the caller's state as it was. `out` may name a run folder."""
    run = None
    with ExitStack() as stack:
        if out:
            existed = out.is_dir()
            create_folder(out, job.name)
            stack.callback(lambda: tidy_folder(out, keep_run=bool(run), keep_folder=existed))
        stack.enter_context(preserve_process_state(device))
        gpu_health = GpuHealth(device, unused_so_far=False) if device.type == "cuda" else None
        runner = CaseRunner(job, model_scenario(model, []), device, gpu_health)
        results = []
        for request in runner.ready.cases:
            with preserve_tensors(model.captured_tensors):
                results.append(runner.measure(request, lambda progress: None))
        failed = [result.case for result in results if result.case.status == "failed"]
        if failed and not any(result.built for result in results):
            raise InputError(f"Cannot run {model.name}: {failed[0].reason}.")
        run = new_run(job, runner.ready)
        run.job, run.complete, run.cases = None, True, [result.case for result in results]
        relate(run.cases)
        for result in results:
            if not out:
                result.case.trace = None
            elif result.case.trace:
                save_file(out, result.case.trace, result.files[result.case.trace])
        if out:
            save_run(out, run)
    return run
