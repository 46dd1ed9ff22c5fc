"""Tuning as a backend, so that the winner of a search is measured like any other variant."""

import dataclasses
import linecache
from collections.abc import Sequence
from functools import partial
from typing import Any

from profiler.backends.eager import prepare_eager
from profiler.backends.interface import Backend, Prepared, Target
from profiler.errors import InputError
from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.runs.records import TUNED, Environment
from profiler.tuning.rewrites.layout import to_channels_last
from profiler.tuning.runtime.drop_in import DropIn
from profiler.tuning.runtime.flattening import tensors_of, unflattener
from profiler.tuning.search import tune_workload
from profiler.tuning.search_log import SearchLog
from profiler.tuning.tracing import mark_plan, plan_origins, without_cuda_graph
from profiler.tuning.training.backend import prepare_step
from profiler.tuning.training.step_race import StepWinner
from profiler.workload.building import autocast_context, is_channels_last
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.model_scenario import random_input
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload
from profiler.workload.sources.input_text import parse_inputs


def tuning_backend(
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
    file_name: str,
    also: Sequence[str],
) -> Backend:
    """Returns a backend for one case. The winner's file is stored as `file_name`.

    Each text in `also` describes the inputs of a further example.
    """

    def prepare(workload: Workload, target: Target) -> Prepared:
        further = [_inputs_like(workload, text) for text in also]
        origins = plan_origins(workload.fn)
        with origins.watching():
            result = tune_workload(
                workload, target.device, environment, log, allow, budget_s, further
            )
        files = {}
        if result.source:
            result.record.file, files[file_name] = file_name, result.source.encode()
        if not (winner := result.winners[0]):
            eager = prepare_eager(workload, target)
            return Prepared(
                call_of(workload.fn, workload),
                mark_modules=eager.mark_modules,
                tuning=result.record,
                files=files,
                prepare_time_s=0,
            )
        if isinstance(winner, StepWinner):
            prepared = prepare_step(workload, target, result.plans, winner, origins)
            return dataclasses.replace(prepared, tuning=result.record, files=files)
        # The other examples' programs would count as this case's memory.
        fn = DropIn(workload.fn, result.plans)
        result._replace(winners=[winner]).hand_over(fn)
        compiles = any(rewrite.compiles for rewrite in winner.plan.call_rewrites)
        return Prepared(
            call_of(fn, workload),
            mark_modules=partial(mark_plan, winner, origins),
            read_graph=lambda: ExecutedGraph() if compiles else None,
            without_cuda_graph=without_cuda_graph(winner),
            tuning=result.record,
            files=files,
            extra_memory_bytes=winner.extra_memory_bytes,
            prepare_time_s=winner.build_time_s,
        )

    return Backend(name=TUNED, prepare_fn=prepare, can_time_backward_alone=True)


def _inputs_like(workload: Workload, text: str) -> tuple[Any, ...]:
    """Returns the workload's inputs with random tensors of other shapes in place of its own."""
    examples, wanted = tensors_of(tuple(workload.inputs)), parse_inputs(text)
    if len(wanted) != len(examples):
        raise InputError(f"--also {text!r} needs {len(examples)} shapes, in one pair of quotes")
    tensors = []
    for example, each in zip(examples, wanted, strict=True):
        x = random_input(each, example.dtype, example.device)
        x = to_channels_last(x) if is_channels_last(example) and x.dim() > 2 else x
        tensors.append(x.requires_grad_(example.requires_grad))
    inputs: tuple[Any, ...] = unflattener(tuple(workload.inputs))(tensors)
    if failure := find_eager_failure(dataclasses.replace(workload, inputs=inputs), None):
        raise InputError(f"with --also {text!r}, {failure.message}")
    return inputs


def emitted_backend(source: str | None) -> Backend:
    """Returns a backend that applies an emitted file. With none, it runs the original."""

    def prepare(workload: Workload, target: Target) -> Prepared:
        if source is None:
            return Prepared(call_of(workload.fn, workload))
        names: dict[str, Any] = {"__name__": __name__}
        # Triton reads each kernel's source, which it finds in this cache as it would in a file.
        file_name = f"<emitted file {hash(source)}>"
        linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name
        exec(compile(source, file_name, "exec"), names)
        with autocast_context(workload):
            tuned = names["apply"](workload.fn, *workload.inputs)
        return Prepared(call_of(tuned, workload))

    return Backend(name=TUNED, prepare_fn=prepare, can_time_backward_alone=True)
