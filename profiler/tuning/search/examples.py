"""Tunes a model for each of its examples, and returns the plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import ismethod
from math import inf
from typing import Any

import msgspec
import torch

from profiler.runs.records import Environment
from profiler.runs.tuning import ANY_SIZE, Allowed, Tuning
from profiler.tuning.copies import outside_hooks, without_outside_hooks
from profiler.tuning.plan import ExamplePlan, Plan
from profiler.tuning.runtime.preparing import shapes_of, without_model
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.search.any_size_search import AnySizeSearch
from profiler.tuning.search.example_search import ExampleSearch
from profiler.tuning.search.log import OutOfTime, SearchLog
from profiler.tuning.sizes import Sizes
from profiler.workload.building import name_of_dtype, tensors_in
from profiler.workload.scenario import Skip, Workload


def tune_workload(
    workload: Workload,
    device: torch.device,
    environment: Environment,
    log: SearchLog,
    allow: str | None,
    budget_s: float | None,
    further_inputs: Sequence[Sequence[Any]] = (),
    interface: type = object,
    only_any_size: bool = False,
) -> tuple[Tuning, Runner]:
    """Searches on the model itself, whose state it restores. Raises `Skip` if it cannot be tuned.

    The runner holds the plan, and what the search has compiled for it. With `only_any_size`, the
    examples only show how the sizes vary, and get no plans of their own.
    """
    fn, training = workload.fn, bool(workload.pass_)
    scripted = isinstance(fn, torch.jit.ScriptModule)
    if training and scripted:
        raise Skip("tuning a training step needs the model's Python source")
    if training and Allowed.of(allow).dtype:
        raise Skip("a training step's precision is set by autocast, so `allow` takes no dtype")
    why_uncompiled = "Dynamo cannot see into TorchScript" if scripted else ""
    if any(module is not fn for module, _, _ in outside_hooks(fn)):
        why_uncompiled = "a hook of yours is registered on a module inside the model"
    pass_: Any = "forward_backward" if training else None  # The plan is for the whole step.
    examples = [
        replace(workload, fn=fn, inputs=it, pass_=pass_)
        for it in (workload.inputs, *further_inputs)
    ]
    shapes = [*map(shapes_of, examples)]  # Examples with the same shapes would share a plan.
    examples = [it for at, it in enumerate(examples) if shapes[at] not in shapes[:at]]
    is_method = ismethod(fn) and isinstance(fn.__self__, torch.nn.Module)
    unchanged = [ExamplePlan(input_shapes=shapes_of(it)) for it in examples]
    plan = plan_from(environment, training, fn.__name__ if is_method else "forward", unchanged)
    runner, sizes = Runner(plan, interface), Sizes([it.inputs for it in examples])
    searches: dict[str, Callable[..., ExampleSearch | AnySizeSearch]] = {
        _describe_inputs(it): partial(ExampleSearch, it)
        for it in ([] if only_any_size else examples)
    }
    if sizes.varying:
        searches[ANY_SIZE] = partial(AnySizeSearch, examples[0], sizes)
    records, winners = list[Tuning](), dict[str, Program | None]()
    with torch.set_grad_enabled(training), without_outside_hooks(fn):
        for index, (inputs, search) in enumerate(searches.items()):
            record = Tuning(
                allow=allow, budget_s=0, inputs=inputs, training=training, live_weights=True
            )
            if index:
                log.next_example(inputs)
            if budget_s:  # A search that ends early leaves its time to the later ones.
                left_s = budget_s - sum(each.seconds for each in records)
                record.budget_s = max(
                    left_s / (len(searches) - index), budget_s / len(searches) / 2
                )
            log.budget_s = record.budget_s or inf
            try:
                winners[inputs] = search(device, log, record, runner, why_uncompiled).run()
            except OutOfTime as late:
                record.stopped = str(late)
            record.tries, record.untried = log.tries, log.untried
            record.seconds, record.budget_s = log.elapsed_s, log.budget_s
            records.append(record)
    any_size = winners.pop(ANY_SIZE, None)
    if (
        sizes.varying
        and not any_size
        and any(it and it.plan.call_rewrites for it in winners.values())
    ):
        # Otherwise another size would be compiled for, in the middle of serving.
        any_size = Program(ExamplePlan(input_shapes=()), training, runner.fall_back, any_size=True)
    won = {it.plan.input_shapes: it for it in winners.values() if it}
    plans = (won[it.input_shapes].plan if it.input_shapes in won else it for it in plan.examples)
    if only_any_size and any_size:
        plans = (_at_any_size(it) for it in plan.examples)
    runner.plan = msgspec.structs.replace(
        plan, examples=tuple(plans), any_size=any_size.plan if any_size else None
    )
    runner.adopt(won.values(), any_size)
    runner.examples = [without_model(it) for it in examples]
    if sizes.varying and records[1:]:
        records[0].any_size = records.pop()
    records[0].also = records[1:]
    return records[0], runner


def _at_any_size(example: ExamplePlan) -> ExamplePlan:
    """Sends an example's calls to the plan for sizes that vary.

    A batch of 1 stays as written, since Dynamo would compile for it in the middle of serving.
    """
    has_one = any(shape[:1] == (1,) for shape in example.input_shapes)
    return msgspec.structs.replace(example, uses_any_size=not has_one)


def plan_from(
    environment: Environment, training: bool, method: str, examples: Sequence[ExamplePlan]
) -> Plan:
    """Returns a plan that says where it was measured."""
    return Plan(
        torch=environment.torch,
        device_name=environment.device_name or environment.device,
        training=training,
        method=method,
        examples=tuple(examples),
    )


def _describe_inputs(workload: Workload) -> str:
    return ", ".join(
        f"{'x'.join(map(str, x.shape)) or '[]'} {name_of_dtype(x.dtype)}"
        for x in tensors_in(workload.inputs)
    )
