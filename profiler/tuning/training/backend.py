"""Prepares the winner of a training search to be measured like any other variant."""

from collections.abc import Sequence
from dataclasses import replace

from profiler.backends.eager import prepare_eager
from profiler.backends.inductor_origins import InductorOrigins
from profiler.backends.interface import Prepared, Target
from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.search_log import WrongResult
from profiler.tuning.training.step_race import StepWinner
from profiler.tuning.training_runtime.step import compile_step, graph_step
from profiler.tuning.training_runtime.trainable import apply_training_plans
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload


def prepare_step(
    workload: Workload,
    target: Target,
    plans: Sequence[Plan],
    winner: StepWinner,
    origins: InductorOrigins,
) -> Prepared:
    """Returns the tuned step. It keeps the search's check, which knows the model's own rounding."""
    tuned, program, plan = apply_training_plans(workload.fn, plans), winner.program, winner.plan
    tuned._dispatcher.adopt(program)
    call = call_of(tuned, workload)

    def check() -> tuple[str | None, float | None]:
        try:
            return None, winner.check.error(tuned)
        except WrongResult as wrong:
            return str(wrong), None

    def without_graphs() -> object:
        program.plan = plan._replace(call_rewrites=(compile_step,))
        try:
            return call()
        finally:
            program.plan = plan

    prepared = Prepared(
        call,
        mark_modules=prepare_eager(workload, target).mark_modules,
        own_check=check,
        extra_memory_bytes=winner.extra_memory_bytes,
        prepare_time_s=winner.build_time_s,
    )
    if compile_step not in plan.call_rewrites:
        return prepared
    replays = graph_step in plan.call_rewrites and workload.pass_ != "backward"
    return replace(
        prepared,
        mark_modules=origins.marking,
        read_graph=ExecutedGraph,
        without_cuda_graph=without_graphs if replays else None,
    )
