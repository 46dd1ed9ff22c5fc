"""Tunes a workload for each of its examples, and returns the plans with their emitted file."""

import dataclasses
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch

from profiler.errors import summarise
from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning.emitting import emit
from profiler.tuning.example_search import ExampleSearch
from profiler.tuning.final_race import Winner
from profiler.tuning.python_state import PythonState
from profiler.tuning.runtime.drop_in import DropIn
from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.module_copy import without_hooks
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.search_log import OutOfTime, SearchLog
from profiler.tuning.state_check import first_calls
from profiler.tuning.training.step_race import StepWinner
from profiler.tuning.training.step_search import tune_step
from profiler.workload.building import is_out_of_memory, name_of_dtype
from profiler.workload.passes import call_of
from profiler.workload.scenario import Skip, Workload


class TuningOutcome(NamedTuple):
    """What a search found. Each list has one entry for each example."""

    record: Tuning
    plans: list[Plan]
    winners: list[Winner | StepWinner | None]
    source: str | None  # The text of the emitted file, if anything gained.

    def hand_over(self, tuned: DropIn) -> None:
        """Gives a module the programs that the search built, so that it need not build them."""
        for winner in filter(None, self.winners):
            captured = [winner.captured] if isinstance(winner, Winner) else []
            tuned._dispatcher.adopt(winner.program, *captured)


def tune_workload(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
    further_inputs: Sequence[Sequence[Any]] = (),
) -> TuningOutcome:
    """Runs the search. Raises `Skip`, with the reason, for a workload that cannot be tuned."""
    if workload.pass_:  # Whichever pass is measured, the plan is for the whole step.
        workload = dataclasses.replace(workload, pass_="forward_backward")
    examples = [workload, *(dataclasses.replace(workload, inputs=it) for it in further_inputs)]
    records: list[Tuning] = []
    plans, winners = [], []
    with torch.set_grad_enabled(bool(workload.pass_)), without_hooks(workload.fn) as had_hooks:
        for index, example in enumerate(examples):
            inputs = _describe_inputs(example)
            if index:
                log.next_example(inputs)
            share_s = None
            if budget_s:  # An example that ends early leaves its time to the later ones.
                left_s = budget_s - sum(record.seconds for record in records)
                share_s = max(left_s / (len(examples) - index), budget_s / len(examples) / 2)
            record = Tuning(allow=allow, budget_s=share_s or 0, inputs=inputs)
            winner = _tune_example(example, device, environment, log, record, share_s)
            shapes = [tuple(x.shape) for x in tensors_of(tuple(example.inputs))]
            plans.append(winner.plan if winner else Plan(input_shapes=shapes))
            records.append(record)
            winners.append(winner)
    source = emit(records, plans, environment, workload.autocast) if any(winners) else None
    if had_hooks and source and not workload.pass_:
        records[0].notes.append(
            "The model has forward hooks, which were left out of the search. While they are "
            "registered, the tuned module runs the original. Remove them before tuning."
        )
    records[0].also = records[1:]
    return TuningOutcome(records[0], plans, winners, source)


def _tune_example(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    record: Tuning,
    budget_s: float | None,
) -> Winner | StepWinner | None:
    log.budget_s, winner = budget_s or inf, None
    try:
        search = tune_step if workload.pass_ else _tune_inference
        winner = search(workload, device, environment, log, record, budget_s)
    except OutOfTime as late:
        record.stopped = str(late)
    record.tries, record.untried = log.tries, log.untried
    record.seconds, record.budget_s = log.elapsed_s, log.budget_s
    return winner


def _tune_inference(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    record: Tuning,
    budget_s: float | None,
) -> Winner | None:
    try:
        first = first_calls(workload, device, environment.any_tf32, log)
        search = ExampleSearch(workload, device, environment, log, record, first, budget_s)
    except (ValueError, RuntimeError, TypeError) as error:
        if isinstance(error, torch.AcceleratorError) or is_out_of_memory(error):
            raise
        with PythonState(workload.fn):
            call_of(workload.fn, workload)()  # This raises the workload's own errors.
        cause = error if type(error) is ValueError else summarise(error)
        raise Skip(f"it cannot be tuned, since {cause}") from None
    return search.run()


def _describe_inputs(workload: Workload) -> str:
    return ", ".join(
        f"{'x'.join(map(str, x.shape)) or '[]'} {name_of_dtype(x.dtype)}"
        for x in tensors_of(tuple(workload.inputs))
    )
