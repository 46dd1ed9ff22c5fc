"""Tunes a model in the caller's process, and applies plans."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

import msgspec
import torch
from rich.console import Console

from profiler.api.tuned import Tuned
from profiler.errors import InputError, check_seconds
from profiler.jobs.caller_state import outside_autocast, preserve_process_state, preserve_tensors
from profiler.measure.environment import describe_environment
from profiler.runs.tuning import Allowed
from profiler.tuning.copies import copy_of_inputs, copy_of_model
from profiler.tuning.plan import Plan
from profiler.tuning.plan_files import read_plan
from profiler.tuning.runtime.in_place import (
    attach,
    callable_for,
    detach,
    hand_over,
    sharing_state,
    untuned,
    untuned_copy,
)
from profiler.tuning.runtime.placing import places_in
from profiler.tuning.runtime.preparing import checked_runner, prepare, require_weights
from profiler.tuning.runtime.runner import Runner
from profiler.views.progress import status_line
from profiler.workload.building import name_of_dtype, set_mode
from profiler.workload.input_errors import find_eager_failure
from profiler.workload.keywords import Keywords
from profiler.workload.lazy import materialise
from profiler.workload.scenario import Skip, Workload
from profiler.workload.sources.live_object import load_live_object

_Model = TypeVar("_Model", bound=torch.nn.Module)
PlanSource = str | PathLike[str] | dict[str, Any]


def tune(
    module_or_fn: Callable[..., Any],
    /,
    *inputs: Any,
    allow: torch.dtype | str | Sequence[torch.dtype | str] | None = None,
    budget: float | None = None,
    also: Sequence[Any] = (),
    backward: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Search for rewrites that make this call faster, under torch's current flags and autocast.

    It returns a `Tuned`. A module is copied, and put in eval mode. With `backward`, the call is a
    training step, and the result trains the module's own parameters. `allow` and `budget` are those
    of `--tune`. `also` lists further examples, each a tuple of inputs or a single input. Any other
    keyword is an input. `kwargs` holds those whose names are taken by these options.
    """
    # Applying a plan needs none of the search.
    from profiler.tuning.search.examples import tune_workload
    from profiler.tuning.search.log import SearchLog

    allowed = _allowed(allow)
    if allowed.dtype and backward:
        raise InputError(
            "A dtype in allow is for inference. Call tune under torch.autocast instead."
        )
    check_seconds("budget", budget)
    if backward and isinstance(module_or_fn, torch.nn.parallel.DistributedDataParallel):
        raise InputError(
            "The ranks' searches would wait for each other. Tune the module first, and wrap the "
            "result in DistributedDataParallel."
        )
    fn, keywords = untuned(module_or_fn), {**(kwargs or {}), **keywords}
    model, device = load_live_object(fn, inputs, keywords)
    example = _example(fn, inputs, keywords, device, backward)
    further = _further_examples(also, fn, keywords, device)
    with _own_calls(example, further, device, model.name):
        with preserve_tensors(model.captured_tensors), status_line(Console(stderr=True)) as show:
            example = replace(example, fn=untuned_copy(fn))
            if isinstance(fn, torch.nn.Module):
                # A model that is in the right mode keeps its submodules' own modes.
                if fn.training != backward:
                    set_mode(example)
                materialise(example, None, None)
            environment = describe_environment(device, None, cold=False)
            log = SearchLog(lambda step, *_: show(f"Tuning {model.name}: {step}"))
            try:
                record, runner = tune_workload(
                    example, device, environment, log, allowed.text, budget, further, Tuned
                )
            except Skip as skip:
                raise InputError(
                    f"{model.name}: {skip}. Change that, or leave out backward."
                ) from None
        runner.found = msgspec.json.encode((record, environment))
        is_copy = isinstance(fn, torch.nn.Module) and not backward
        tuned = hand_over(example.fn if is_copy else sharing_state(fn), runner)
        prepare(tuned, runner)
    return tuned


def apply(model: _Model, plan: PlanSource | None, /, *inputs: Any, **keywords: Any) -> _Model:
    """Change a model in place so that it runs under a plan, and return it. `None` undoes that.

    `plan` is the path of a plan's JSON. With inputs, the plan is compiled and checked for a call
    like this one at once, under torch's current flags and autocast. A plan from `run --tune` goes
    to the modules that it was made for, wherever they lie inside the model.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"apply changes a module in place, and cannot change a {type(model).__name__}. For a "
            "method, give the module that it belongs to."
        )
    if plan is None:
        for module in model.modules():
            detach(module)
        return model
    places = places_in(model, read_plan(plan))
    if (inputs or keywords) and "" not in places:
        raise InputError(
            f"The plan is for {' and '.join(places)}, inside this model. Leave out the inputs, or "
            "give that module with its own."
        )
    for path, part in places.items():
        module = model.get_submodule(path) if path else model
        _apply(module, module, part, inputs, keywords)
    return model


def with_plan(model: Callable[..., Any], plan: PlanSource, /, *inputs: Any, **keywords: Any) -> Any:
    """Return what `tune` returned when it found this plan, and leave the model as it is.

    That is a copy for inference, and has the model's own parameters for training.
    """
    places = places_in(fn := untuned(model), read_plan(plan))
    if not (found := places.get("")):
        raise InputError(f"The plan is for {' and '.join(places)}, inside this model. Use apply.")
    if is_copied := isinstance(fn, torch.nn.Module) and not found.training:
        fn = untuned_copy(fn)
    return _apply(fn, fn if is_copied else sharing_state(fn), found, inputs, keywords)


def _apply(
    model: Any, target: Any, plan: Plan, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Checks a plan against the model, and then tunes `target`, which has the model's state."""
    runner = Runner(plan, Tuned)
    attach(sharing_state(model), runner)  # This raises if the model lacks the plan's method.
    if not (inputs or keywords):
        require_weights(model, plan)
        return hand_over(target, runner)
    fn = callable_for(sharing_state(model), runner)
    found, device = load_live_object(fn, inputs, keywords)
    example = _example(fn, inputs, keywords, device, plan.training)
    with _own_calls(example, [], device, found.name):
        with preserve_tensors(found.captured_tensors):
            runner = checked_runner(model, runner, example, device)
        prepare(tuned := hand_over(target, runner), runner)
    return tuned


def _allowed(allow: Any) -> Allowed:
    values = allow if isinstance(allow, list | tuple | set) else [] if allow is None else [allow]
    return Allowed.of(
        *(name_of_dtype(it) if isinstance(it, torch.dtype) else str(it) for it in values)
    )


def _example(
    fn: Any, args: Sequence[Any], keywords: Mapping[str, Any], device: torch.device, backward: bool
) -> Workload:
    """The call keeps the form that the user gave it, since Dynamo compiles each form apart."""
    casting = torch.is_autocast_enabled(device.type)
    with torch.inference_mode(False):
        inputs = copy_of_inputs((*args, Keywords(keywords)) if keywords else args)
    autocast = torch.get_autocast_dtype(device.type) if casting else None
    return Workload(fn, inputs, autocast=autocast, pass_="forward_backward" if backward else None)


@contextmanager
def _own_calls(
    example: Workload, further: Sequence[Sequence[Any]], device: torch.device, name: str
) -> Iterator[None]:
    """Keeps the caller's state, and explains an error that the model raises by itself."""
    with (
        preserve_process_state(device),
        torch.no_grad(),
        outside_autocast(device),
    ):
        try:
            yield
        except InputError:
            raise
        except Exception:
            for inputs in (example.inputs, *further):
                copy = replace(
                    example, fn=copy_of_model(example.fn), inputs=copy_of_inputs(inputs), pass_=None
                )
                if failure := find_eager_failure(copy, None):
                    raise InputError(f"Cannot run {name}: {failure.message}.") from None
            raise


def _further_examples(
    also: Any, fn: Callable[..., Any], keywords: Mapping[str, Any], device: torch.device
) -> list[Any]:
    """If the first example has keywords, a further one that ends with a dict gives its own."""
    if not isinstance(also, list | tuple):
        raise InputError(f"also takes a list of examples, not a {type(also).__name__}.")
    examples = []
    for example in also:
        args, own = example if isinstance(example, tuple) else (example,), keywords
        if keywords and args and isinstance(args[-1], dict):
            args, own = args[:-1], {**keywords, **args[-1]}
        if load_live_object(fn, args, own)[1] != device:
            raise InputError(f"The first example is on {device}. Put those in `also` there too.")
        examples.append(_example(fn, args, own, device, backward=False).inputs)
    return examples
