"""Compiles, checks and captures a plan ahead of the user's first call."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import msgspec
import torch

from profiler.errors import InputError
from profiler.torch_compat import ConvolutionModule, map_tensors
from profiler.tuning.checks.call_check import CallCheck, settle_model, wider_dtypes
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.copies import (
    copy_of_inputs,
    modules_of,
    without_outside_hooks,
)
from profiler.tuning.layer import Layer
from profiler.tuning.plan import Convolution, ExamplePlan, Plan, Shapes, sorted_shapes
from profiler.tuning.runtime.in_place import (
    attach,
    callable_for,
    sharing_state,
    untuned,
    untuned_copy,
)
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.runner import FIRST_CALLS, Runner
from profiler.tuning.sizes import with_shape
from profiler.tuning.snapshot import Snapshot, named_weights
from profiler.tuning.survey import Survey, survey
from profiler.workload.building import tensors_in
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload


def shapes_of(example: Workload) -> Shapes:
    """Returns what a plan knows an example by."""
    return sorted_shapes(x.shape for x in tensors_in(example.inputs))


def without_model(example: Workload) -> Workload:
    """Returns a copy of an example that a runner can keep."""
    return replace(example, fn=torch.nn.Identity(), inputs=copy_of_inputs(example.inputs))


def prepare(tuned: Any, runner: Runner, may_fail: bool = False) -> None:
    """Builds each example's program, with its CUDA graphs, and undoes what those calls change.

    With `may_fail`, an example that the model no longer takes is passed over, as after `half()`.
    """
    for example in runner.examples:
        program = runner.programs[shapes_of(example)]
        if not program.plan.changes_nothing:
            ignored = [RuntimeError] if may_fail else []
            with (
                torch.set_grad_enabled(runner.plan.training),
                suppress(*ignored),
                without_outside_hooks(untuned(tuned)),
            ):
                _first_calls(tuned, runner, program, example)
    if runner.plan.any_size and not runner.plan.any_size.changes_nothing:
        with torch.set_grad_enabled(runner.plan.training), without_outside_hooks(untuned(tuned)):
            _prepare_any_size(tuned, runner, may_fail)


def _prepare_any_size(tuned: Any, runner: Runner, may_fail: bool) -> None:
    """Compiles for a batch of 1 and for larger ones, as far as no example's plan serves those."""
    if not (example := max(runner.examples, key=shapes_of, default=None)):
        return
    shapes = [it.input_shapes for it in runner.plan.examples]
    batches = {each[-1][0] for each in shapes if each and each[-1]}
    others_vary = len({tuple(sorted(shape[1:] for shape in each)) for each in shapes}) > 1
    first = next((x.size(0) for x in tensors_in(example.inputs) if x.dim()), 1)
    wanted = {first} if len(batches) < 2 else {max(first, 2)}
    if len(batches) > 1 and (others_vary or 1 not in batches):
        wanted.add(1)
    for batch in wanted:
        inputs = map_tensors(partial(_with_batch, first, batch), tuple(example.inputs))
        ignored = [RuntimeError] if may_fail or batch != first else []
        with at_any_size(runner), suppress(*ignored):
            _first_calls(tuned, runner, runner.any_size, replace(example, inputs=inputs))


def _with_batch(old: int, new: int, x: torch.Tensor) -> torch.Tensor:
    return with_shape(x, [new, *x.shape[1:]]) if x.shape[:1] == (old,) else x


@contextmanager
def at_any_size(runner: Runner) -> Iterator[None]:
    """Sends even an example's calls to the plan for sizes that vary."""
    runner.only_any_size = True
    try:
        yield
    finally:
        runner.only_any_size = False


def _first_calls(tuned: Any, runner: Runner, program: Program, example: Workload) -> None:
    def call(fn: Any) -> object:
        inputs = copy_of_inputs(example.inputs)
        return call_of(callable_for(fn, runner), replace(example, inputs=inputs, pass_=None))()

    def start_afresh() -> None:
        if program is not runner.any_size:
            runner.use(program)
        program.tracer.compiling_calls = 0

    plain = sharing_state(tuned)
    settle_model(replace(example, fn=callable_for(plain, runner)), lambda: call(plain))
    state = Snapshot(plain)
    try:
        if runner.plan.training and isinstance(plain, torch.nn.Module) and not plain.training:
            plain.train()
        start_afresh()
        for _ in range(FIRST_CALLS - 1 if program.plan.call_rewrites else 1):
            call(tuned)
    finally:
        state.restore()
        start_afresh()  # The user's first calls may differ from these, as under `inference_mode`.


def checked_runner(model: Any, runner: Runner, example: Workload, device: torch.device) -> Runner:
    """Returns a runner for this example too, once it has matched the model on a copy.

    A plan whose compiled form does not match runs uncompiled. Any other fault raises InputError.
    """
    shapes, plan = shapes_of(example), runner.plan
    own = msgspec.structs.replace(plan.nearest(shapes), input_shapes=shapes)
    copy = untuned_copy(model)
    with torch.set_grad_enabled(plan.training), without_outside_hooks(copy):
        example, surveys = replace(example, fn=callable_for(copy, runner)), list[Survey]()
        settle_model(example, lambda: surveys.append(survey(example)))
        [found] = surveys
        _require_layers(own, found.layers)
        dtypes = found.dtypes | own.lower_dtypes
        check = CallCheck(example, Snapshot(example.fn), device, dtypes, wider_dtypes(dtypes))
        while True:
            others = [it for it in plan.examples if it.input_shapes != shapes]
            runner = Runner(
                msgspec.structs.replace(plan, examples=(own, *others)), runner.interface
            )
            is_compiled = bool(own.call_rewrites or (plan.any_size and plan.any_size.call_rewrites))
            try:
                if check.why_blind and is_compiled:
                    raise WrongResult(f"nothing could be checked, since {check.why_blind}")
                check.error(tuned := callable_for(attach(sharing_state(copy), runner), runner))
                if plan.any_size:
                    with at_any_size(runner):
                        check.error(tuned)
                runner.programs[shapes].release_graphs()
                runner.examples = [without_model(example)]
                return runner
            except WrongResult as wrong:
                if not is_compiled:
                    raise InputError(f"The plan changes the result: {wrong}. Tune again.") from None
                warnings.warn(f"The tuned model runs uncompiled: {wrong}.", stacklevel=4)
                own = own.without_call_rewrites()
                if plan.any_size:
                    any_size = plan.any_size.without_call_rewrites()
                    plan = msgspec.structs.replace(plan, any_size=any_size)


def require_weights(model: Any, plan: Plan) -> None:
    """Raises InputError if no weight of the model could be one of the plan's."""
    planned = {it for each in (*plan.examples, plan.any_size) if each for it in _rewritten(each)}
    modules = [module for root in modules_of(model) for module in root.modules()]
    layers = [it for it in modules if isinstance(it, ConvolutionModule)]
    kinds = {
        (tuple(it.kernel_size), tuple(it.stride), it.groups, it.in_channels * it.out_channels)
        for it in layers
    }
    owned = {id(x) for it in layers for x in (*it.parameters(), *it.buffers())}
    tensors = [*named_weights(model).values()]
    tensors += [x for it in modules for x in vars(it).values() if isinstance(x, torch.Tensor)]
    sizes = {x.numel() for x in tensors if id(x) not in owned}

    def could_be(it: Convolution) -> bool:
        rows, columns, *kernel = it.weight_shape
        is_layer = (tuple(kernel), it.stride, it.groups, rows * columns * it.groups) in kinds
        return is_layer or prod(it.weight_shape) in sizes

    if planned and not any(map(could_be, planned)):
        raise _for_other_layers(planned, " If it computes its weights, pass example inputs.")


def _rewritten(plan: ExamplePlan) -> set[Convolution]:
    own = [it for it in plan.sites if not it.is_from_block]
    sites = [it for it in own if it.steps or it.steps_uncompiled] or own
    return {site.convolution for site in sites}


def _require_layers(plan: ExamplePlan, layers: Sequence[Layer]) -> None:
    """Uneven padding is a convolution only inside a graph, so padding is left out."""

    def unpadded(it: Convolution) -> Convolution:
        return msgspec.structs.replace(it, padding=())

    found = {unpadded(Convolution.of(layer)) for layer in layers}
    if missing := {it for it in _rewritten(plan) if unpadded(it) not in found}:
        raise _for_other_layers(missing)


def _for_other_layers(missing: set[Convolution], more: str = "") -> InputError:
    first = min(missing, key=lambda it: it.weight_shape)
    weight, stride = ("x".join(map(str, it)) for it in (first.weight_shape, first.stride))
    return InputError(
        f"The plan is for other layers: the model has no layer {weight} with stride {stride}. "
        f"Give the model that was tuned, or tune this one.{more}"
    )
