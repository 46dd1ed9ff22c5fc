"""Tuning as a backend, so that the winner of a search is measured like any other variant."""

from typing import Any

from profiler.backends.interface import Backend, Prepared, Target
from profiler.runs.records import TUNED, Environment
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.search import tune_workload
from profiler.tuning.search_log import SearchLog
from profiler.workload.building import autocast_context
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload


def tuning_backend(
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
    file_name: str,
) -> Backend:
    """Returns a backend for one case. The winner's file is stored as `file_name`."""

    def prepare(workload: Workload, target: Target) -> Prepared:
        result = tune_workload(workload, target.device, environment, log, allow, budget_s)
        files = {}
        if result.source:
            result.record.file, files[file_name] = file_name, result.source.encode()
        return Prepared(
            call_of(result.fn, workload),
            replays_cuda_graph=cuda_graph.name in result.record.rewrites,
            tuning=result.record,
            files=files,
            extra_memory_bytes=result.extra_memory_bytes,
            prepare_time_s=result.build_time_s,
        )

    # The search itself refuses every training pass, with a clearer reason.
    return Backend(name=TUNED, prepare_fn=prepare, can_time_backward_alone=True)


def emitted_backend(source: str | None) -> Backend:
    """Returns a backend that applies an emitted file. With none, it runs the original."""

    def prepare(workload: Workload, target: Target) -> Prepared:
        if source is None:
            return Prepared(call_of(workload.fn, workload))
        names: dict[str, Any] = {"__name__": __name__}
        exec(source, names)
        with autocast_context(workload):
            tuned = names["apply"](workload.fn, *workload.inputs)
        return Prepared(call_of(tuned, workload))

    return Backend(name=TUNED, prepare_fn=prepare, can_time_backward_alone=True)
