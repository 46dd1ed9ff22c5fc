"""Searches for a plan for one module of a script, on a copy, in the memory that is free."""

import gc
from collections.abc import Callable

import torch
from msgspec.structs import replace

from profiler.jobs.loops.tuning.rehearsal import CannotTune, Rehearsal, own_calls
from profiler.jobs.memory.room import free_bytes
from profiler.measure.environment import describe_environment
from profiler.runs.tuning import Tuning
from profiler.tuning.plan import Plan
from profiler.tuning.runtime.placing import kind_of
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.examples import plan_from, tune_workload
from profiler.tuning.search.log import SearchLog
from profiler.tuning.search.single_layers import tune_single_layers
from profiler.tuning.sizes import Sizes
from profiler.workload.building import is_out_of_memory

_MAX_GRAPHS_SHARE = 0.25  # CUDA graphs may keep this share of the free memory for good.


def search(
    rehearsal: Rehearsal, budget_s: float | None, show: Callable[[str], None]
) -> tuple[Tuning, Runner]:
    """Returns the record, and a runner with what the search has compiled. Raises `CannotTune`."""
    call, found = rehearsal.call, None

    def new_log() -> SearchLog:
        return SearchLog(lambda step, *_: show(f"Tuning {call.name.path}: {step}"))

    try:
        with own_calls(call):
            environment = describe_environment(call.device, None, cold=False)
            try:
                if rehearsal.has_room_for_calls():
                    varies = bool(
                        call.smallest and Sizes([call.example.inputs, call.smallest]).varying
                    )
                    found = tune_workload(
                        rehearsal.example(),
                        call.device,
                        environment,
                        new_log(),
                        None,
                        budget_s,
                        [call.smallest] * varies,
                        only_any_size=varies,
                    )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if not found:
                give_memory_back(call.device)
                rehearsal.require_room_for_layers()
                record, plan = tune_single_layers(
                    rehearsal.example(), call.device, new_log(), budget_s
                )
                found = record, Runner(plan_from(environment, call.training, "forward", [plan]))
    finally:
        give_memory_back(call.device)
    record, runner = found
    runner.plan = replace(runner.plan, module=kind_of(call.module))
    if runner.plan.changes_nothing and record.stopped:
        raise CannotTune(f"{record.stopped}; raise --budget")
    return record, runner


def within_memory(record: Tuning, runner: Runner, device: torch.device, step_bytes: int) -> Plan:
    """Returns the runner's plan, less what the script's step could lack the memory for.

    The step takes `step_bytes` beyond what lies in memory between steps. Raises `CannotTune`.
    """
    plan, room = runner.plan, free_bytes(device) - step_bytes
    tuned, original = record.tuned_memory_bytes or 0, record.original_memory_bytes or 0
    if tuned - original > room:
        raise CannotTune("its plan needs more memory than the script leaves")
    if "cuda_graph" in record.rewrites and (tuned or step_bytes) > _MAX_GRAPHS_SHARE * room:
        record.notes.append(
            "The plan goes without its CUDA graphs, whose memory the script may need."
        )
        return replace(plan, examples=tuple(it.without_cuda_graph() for it in plan.examples))
    return plan


def give_memory_back(device: torch.device) -> None:
    """Frees what our own calls have left behind."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
