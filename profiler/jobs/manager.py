"""Runs a job's cases on a pool of workers, and stores each case as it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.jobs.placement import Placement
from profiler.jobs.pool import WorkerPool, open_pool
from profiler.jobs.protocol import CaseRequest, Ready
from profiler.jobs.repeats import add_repeat, max_processes, needs_repeat
from profiler.runs.folder import (
    LOG_FILE,
    RUN_FILE,
    create_folder,
    load_run,
    lock_folder,
    save_file,
    save_run,
    tidy_folder,
)
from profiler.runs.records import Case, Job, Params, Run, case_key
from profiler.runs.relations import relate
from profiler.runs.selection import varying


@dataclass(frozen=True)
class Callbacks:
    """How the manager keeps its caller informed."""

    # Its arguments are the cases done, the cases planned, the current case and that case's stage.
    on_progress: Callable[[int, int, str, str], None]
    on_warning: Callable[[str], None]
    # This sees every case's parameters before any is measured, and may raise InputError.
    check_parameters: Callable[[list[Params]], None] = lambda sets: None


@dataclass
class StoredRun:
    """A run, and the folder that holds it."""

    folder: Path
    run: Run


def measure(job: Job, out: Path | None, placement: Placement, callbacks: Callbacks) -> StoredRun:
    """Measures a new run. After Ctrl-C, any finished cases are returned as an incomplete run."""
    folder_existed = bool(out and out.is_dir())
    folder, run = create_folder(out, job.name), None
    with lock_folder(folder):
        try:
            with open_pool(job, placement, folder / LOG_FILE, callbacks.on_warning) as pool:
                ready = pool.start(None, require_all=not placement.ray)
                run = new_run(job, ready)
                any_built = _measure_remaining(folder, run, ready, pool, callbacks)
            failed = [case for case in run.cases if case.status == "failed"]
            if failed and not any_built:
                run = None
                what = job.name if job.kind == "scenario" else f"the {job.kind}"
                raise InputError(f"Cannot run {what}: {failed[0].reason}.")
        except KeyboardInterrupt:
            if not (run and run.cases):
                raise
            save_run(folder, run)
        finally:
            tidy_folder(folder, keep_run=bool(run and run.cases), keep_folder=folder_existed)
    return StoredRun(folder, run)


def resume(folder: Path, job: Job, placement: Placement, callbacks: Callbacks) -> StoredRun:
    """Measures the cases that a run lacks, and those that failed for a passing cause."""
    with lock_folder(folder):
        run = load_run(folder / RUN_FILE)
        try:
            with open_pool(job, placement, folder / LOG_FILE, callbacks.on_warning) as pool:
                ready = pool.start(run.environment, require_all=not placement.ray)
                planned = {case_key(request.params, request.variant) for request in ready.cases}
                unplanned = {case.key for case in run.cases} - planned
                if unplanned or ready.source_sha256 != run.source_sha256:
                    raise InputError(
                        f"{job.source} has changed since this run began. Put it back, or make a "
                        "new run."
                    )
                _measure_remaining(folder, run, ready, pool, callbacks)
        except KeyboardInterrupt:
            save_run(folder, run)
        finally:
            tidy_folder(folder, keep_run=True, keep_folder=True)
    return StoredRun(folder, run)


def new_run(job: Job, ready: Ready) -> Run:
    """Returns the record of a run that has no cases yet."""
    return Run(
        scenario=job.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        planned=len(ready.cases),
        baseline=ready.baseline,
        job=job,
        source_sha256=ready.source_sha256,
        notes=ready.notes,
        environment=ready.environment,
    )


def _measure_remaining(
    folder: Path, run: Run, ready: Ready, pool: WorkerPool, callbacks: Callbacks
) -> bool:
    """Adds the missing cases to the run, and returns whether any of them could be built."""
    parameter_sets = [request.params for request in ready.cases]
    callbacks.check_parameters(parameter_sets)
    requests = {case_key(request.params, request.variant): request for request in ready.cases}
    cases = {case.key: case for case in run.cases}
    remaining = {k: r for k, r in requests.items() if k not in cases or cases[k].can_retry}
    axes = varying(parameter_sets)

    def on_stage(request: CaseRequest, stage: str) -> None:
        name = " ".join([request.variant, *(f"{axis}={request.params[axis]}" for axis in axes)])
        if request.repeat:
            name += f", in process {request.repeat + 1}"
        callbacks.on_progress(len(requests) - len(remaining), len(requests), name, stage)

    def store(last_round: bool = False) -> None:
        run.cases = [cases[key] for key in requests if key in cases]
        repeating = not last_round and any(needs_repeat(run, case) for case in run.cases)
        run.complete = not (remaining or repeating)
        relate(run.cases)
        save_run(folder, run)

    any_built = False
    store()
    for result in pool.measure(list(remaining.values()), on_stage):
        any_built = any_built or result.built
        # The files are saved first, so that run.json never names one that is missing.
        for name, content in result.files.items():
            save_file(folder, name, content)
        cases[result.case.key] = result.case
        del remaining[result.case.key]
        store()
    for repeat in range(1, max_processes(run)):
        remaining = {
            case.key: replace(requests[case.key], repeat=repeat, plan=_plan_of(folder, case))
            for case in run.cases
            if needs_repeat(run, case)
        }
        for result in pool.measure(list(remaining.values()), on_stage):
            add_repeat(cases[result.case.key], result.case)
            del remaining[result.case.key]
            store(last_round=repeat == max_processes(run) - 1)
    return any_built


def _plan_of(folder: Path, case: Case) -> str | None:
    name = case.tuning and case.tuning.plan
    return (folder / Path(name).name).read_text(encoding="utf-8") if name else None
