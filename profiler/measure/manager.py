"""Runs a job's cases, and stores each as it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from profiler.errors import InputError
from profiler.measure.crew import Crew, open_crew
from profiler.measure.messages import Plan, Request
from profiler.measure.placement import Placement
from profiler.runs.folder import (
    LOG_FILE,
    RUN_FILE,
    create_folder,
    holding,
    load_run,
    save_file,
    save_run,
    tidy_folder,
)
from profiler.runs.records import Job, Params, Run, case_key
from profiler.runs.relations import relate
from profiler.runs.selection import varying


@dataclass(frozen=True)
class Watcher:
    # The number of cases done, the number planned, the case in hand and its stage
    progress: Callable[[int, int, str, str], None]
    warn: Callable[[str], None]
    approve: Callable[[list[Params]], None] = lambda sets: None  # may raise InputError


@dataclass
class Measured:
    folder: Path
    run: Run


def measure(job: Job, out: Path | None, placement: Placement, watcher: Watcher) -> Measured:
    """After Ctrl-C this returns the finished cases as an incomplete run, if there are any."""
    name = job.name
    existed = bool(out and out.is_dir())
    folder, run = create_folder(out, name), None
    try:
        with holding(folder), open_crew(job, placement, folder / LOG_FILE, watcher.warn) as crew:
            plan = crew.start(None, all_or_none=not placement.ray)
            run = new_run(job, plan)
            built = _fill(folder, run, plan, crew, watcher)
        failed = [case for case in run.cases if case.status == "failed"]
        if failed and not built:
            run = None
            raise InputError(f"Cannot run {'the ' * (job.kind == name)}{name}: {failed[0].reason}.")
    except KeyboardInterrupt:
        if not (run and run.cases):
            raise
        save_run(folder, run)
    finally:
        tidy_folder(folder, keep_run=bool(run and run.cases), keep_folder=existed)
    return Measured(folder, run)


def new_run(job: Job, plan: Plan) -> Run:
    return Run(
        scenario=job.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        planned=len(plan.cases),
        baseline=plan.baseline,
        job=job,
        source_sha256=plan.source_sha256,
        notes=plan.notes,
        environment=plan.environment,
    )


def resume(folder: Path, job: Job, placement: Placement, watcher: Watcher) -> Measured:
    """Measure the cases that the run lacks, and those whose worker was lost."""
    with holding(folder):
        run = load_run(folder / RUN_FILE)
        try:
            with open_crew(job, placement, folder / LOG_FILE, watcher.warn) as crew:
                plan = crew.start(run.environment, all_or_none=not placement.ray)
                planned = {case_key(request.params, request.variant) for request in plan.cases}
                strays = {case.key for case in run.cases} - planned
                if strays or plan.source_sha256 != run.source_sha256:
                    raise InputError(
                        f"{job.source} has changed since this run began. Put it back, or make a "
                        "new run."
                    )
                _fill(folder, run, plan, crew, watcher)
        except KeyboardInterrupt:
            save_run(folder, run)
        finally:
            tidy_folder(folder, keep_run=True, keep_folder=True)
    return Measured(folder, run)


def _fill(folder: Path, run: Run, plan: Plan, crew: Crew, watcher: Watcher) -> bool:
    """Returns whether any case could be built."""
    watcher.approve([request.params for request in plan.cases])
    requests = {case_key(request.params, request.variant): request for request in plan.cases}
    cases = {case.key: case for case in run.cases}
    left = {k: r for k, r in requests.items() if k not in cases or cases[k].worker_lost}
    axes = varying([request.params for request in plan.cases])

    def on_stage(request: Request, stage: str) -> None:
        name = " ".join([request.variant, *(f"{k}={request.params[k]}" for k in axes)])
        watcher.progress(len(requests) - len(left), len(requests), name, stage)

    built, run.complete = False, not left
    save_run(folder, run)
    for outcome in crew.measure(list(left.values()), on_stage):
        case, built = outcome.case, built or outcome.built
        for name, content in outcome.files.items():  # first: run.json names only what is there
            save_file(folder, name, content)
        cases[case.key] = case
        del left[case.key]
        run.cases, run.complete = [cases[key] for key in requests if key in cases], not left
        relate(run.cases)
        save_run(folder, run)
    return built
