"""Tuning as a backend, so that the winner of a search is measured like any other variant."""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from profiler.backends.eager import prepare_eager
from profiler.backends.inductor_origins import InductorOrigins
from profiler.backends.interface import Backend, Prepared, Target
from profiler.errors import InputError
from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.runs.records import TUNED, Environment
from profiler.runs.tuning import plan_name
from profiler.torch_compat import map_tensors
from profiler.tuning.layer import to_channels_last
from profiler.tuning.plan_files import read_plan, to_json, to_python
from profiler.tuning.runtime.in_place import attach, sharing_state
from profiler.tuning.runtime.package import make_package
from profiler.tuning.runtime.preparing import prepare, shapes_of, without_model
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.examples import tune_workload
from profiler.tuning.search.log import COMPILE_LIMIT_S, SearchLog
from profiler.tuning.search.plan_search import kept_bytes
from profiler.tuning.tracing import marking, without_cuda_graphs
from profiler.workload.building import is_channels_last, tensors_in
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.keywords import split_inputs
from profiler.workload.method_call import MethodCall
from profiler.workload.model_scenario import as_arguments, random_input
from profiler.workload.passes import Call, call_of
from profiler.workload.scenario import Workload
from profiler.workload.sources.input_text import parse_inputs

_PACKAGE = "model.pt2"


def tuning_backend(
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
    file_name: str,
    also: Sequence[str],
    packages: bool,
) -> Backend:
    """Returns a backend for one case. The winner is stored as `file_name`, and as JSON.

    Each text in `also` describes the inputs of a further example.
    """

    def prepare_tuned(workload: Workload, target: Target) -> Prepared:
        further = [_inputs_like(workload, text) for text in also]
        origins = InductorOrigins(workload.fn, is_tuned=True)
        with origins.watching():
            record, runner = tune_workload(
                workload, target.device, environment, log, allow, budget_s, further
            )
        files = {}
        if not runner.plan.changes_nothing:
            record.file, record.plan = file_name, plan_name(file_name)
            plan = runner.plan
            if isinstance(workload.fn, MethodCall):  # The user has the model inside it.
                plan = replace(plan, method=workload.fn.method)
            files = {record.file: to_python(plan), record.plan: to_json(plan)}
        if packages:
            log.announce("making the package", 2 * COMPILE_LIMIT_S)
            try:
                files[_PACKAGE] = make_package(workload.fn, runner, target.device)
                record.package = _PACKAGE
            except InputError as error:
                record.why_no_package = str(error)
        program, start = runner.programs[shapes_of(workload)], perf_counter()
        call = _tuned_call(workload, runner)
        prepared = Prepared(
            call,
            mark_modules=prepare_eager(workload, target).mark_modules,
            tuning=record,
            files=files,
            # Only the search's check knows a step's own rounding, which a deep model magnifies.
            is_checked=bool(workload.pass_) and not record.kept_original,
            extra_memory_bytes=kept_bytes(program),
            prepare_time_s=perf_counter() - start + (record.compile_s or 0),
        )
        if not (rewrites := program.plan.call_rewrites):
            return prepared
        replays = "cuda_graph" in rewrites and workload.pass_ != "backward"
        return dataclasses.replace(
            prepared,
            mark_modules=partial(marking, program, origins),
            read_graph=lambda: ExecutedGraph() if "inductor" in rewrites else None,
            without_cuda_graph=partial(without_cuda_graphs, program, call) if replays else None,
        )

    return Backend(name=TUNED, prepare_fn=prepare_tuned, can_time_backward_alone=True)


def planned_backend(plan: str | None) -> Backend:
    """Returns a backend that applies a plan's JSON. With none, it runs the original."""

    def prepare_planned(workload: Workload, target: Target) -> Prepared:
        if plan is None:
            return Prepared(call_of(workload.fn, workload))
        found = read_plan(json.loads(plan))
        if isinstance(workload.fn, MethodCall):
            found = replace(found, method="forward")
        return Prepared(_tuned_call(workload, Runner(found)))

    return Backend(name=TUNED, prepare_fn=prepare_planned, can_time_backward_alone=True)


def _tuned_call(workload: Workload, runner: Runner) -> Call:
    """The other examples are not prepared, since their graphs would count as this case's memory."""
    runner.examples = [without_model(workload)]
    prepare(tuned := attach(sharing_state(workload.fn), runner), runner)
    return call_of(tuned, workload)


def _inputs_like(workload: Workload, text: str) -> tuple[Any, ...]:
    """Returns the workload's inputs with random tensors of other shapes in place of its own."""
    count, wanted = len(tensors_in(workload.inputs)), parse_inputs(text)
    if len(wanted) != count:
        raise InputError(f"--also {text!r} needs {count} shapes, in one pair of quotes")
    args, keywords = split_inputs(as_arguments(workload.fn, wanted, wanted))
    if any(it.name for it in wanted) and [*keywords] != [*split_inputs(workload.inputs)[1]]:
        raise InputError(f"--also {text!r} needs the names that --input has")
    remaining = iter([*args, *keywords.values()])

    def like(example: Any) -> Any:
        x = random_input(next(remaining), example.dtype, example.device)
        x = to_channels_last(x) if is_channels_last(example) and x.dim() > 2 else x
        return x.requires_grad_(example.requires_grad)

    inputs: tuple[Any, ...] = map_tensors(like, tuple(workload.inputs))
    if failure := find_eager_failure(dataclasses.replace(workload, inputs=inputs), None):
        raise InputError(f"with --also {text!r}, {failure.message}")
    return inputs
