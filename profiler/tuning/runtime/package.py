"""Makes an AOTInductor package of a tuned model, and checks it against the original."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from profiler.errors import InputError, summarise
from profiler.torch_compat.packages import compile_package, load_package
from profiler.tuning.checks.call_check import CallCheck, wider_dtypes
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.copies import without_outside_hooks
from profiler.tuning.plan import ExamplePlan, resolve
from profiler.tuning.rewrite import is_generated
from profiler.tuning.runtime.any_size import any_size_plan
from profiler.tuning.runtime.exporting import export_as_written, with_rewrites
from profiler.tuning.runtime.in_place import callable_for, untuned_copy
from profiler.tuning.runtime.preparing import shapes_of
from profiler.tuning.runtime.regions import building
from profiler.tuning.runtime.runner import Runner
from profiler.tuning.sizes import Sizes
from profiler.tuning.snapshot import Snapshot
from profiler.tuning.survey import survey
from profiler.workload.scenario import Workload


def make_package(model: Any, runner: Runner, device: torch.device) -> bytes:
    """Returns the file's contents, for the runner's examples and the sizes between them.

    Raises InputError if the model cannot be exported whole, or if the package computes otherwise.
    """
    if runner.plan.training:
        raise InputError("A package is for inference. Save this plan as .json instead.")
    if not runner.examples:
        raise InputError("A package needs example inputs. Give them to `apply` first.")
    copy = untuned_copy(model)
    examples = [replace(it, fn=callable_for(copy, runner)) for it in runner.examples]
    sizes = Sizes([it.inputs for it in examples])
    traced, plan = examples[0], runner.plan.nearest(shapes_of(examples[0]))
    if sizes.varying:  # A size of 1 would be compiled in.
        traced = replace(traced, inputs=sizes.largest())
        plan = any_size_plan(runner.plan)
    elif examples[1:]:
        raise InputError("The examples differ in more than their sizes. Tune for one of them.")
    with torch.no_grad(), without_outside_hooks(copy):
        if _has_kernels(plan):
            try:
                return _checked_package(traced, examples, sizes, plan, device)
            except _CannotCompile as error:
                warnings.warn(f"The package goes without generated kernels. {error}.", stacklevel=3)
        try:
            return _checked_package(traced, examples, sizes, _without_kernels(plan), device)
        except _CannotCompile as error:
            raise InputError(f"{error}. Save the plan as .json instead.") from None


class _CannotCompile(Exception):
    """The model can be exported, but not with this plan."""


def _checked_package(
    traced: Workload,
    examples: Sequence[Workload],
    sizes: Sizes,
    plan: ExamplePlan,
    device: torch.device,
) -> bytes:
    state, varying = Snapshot(traced.fn), sizes.varying_dimensions
    try:
        with warnings.catch_warnings(action="ignore"):
            program = export_as_written(traced, varying)
    except Exception as error:
        raise InputError(
            f"The model cannot be exported whole: {summarise(error)}. Change that, or save the "
            "plan as .json."
        ) from None
    finally:
        state.restore()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.pt2")
        try:
            with warnings.catch_warnings(action="ignore"):
                program = with_rewrites(program, traced, varying, plan)
                with building():
                    compile_package(program, file)
            package = load_package(file)
            for example in examples:
                _check(package, example, plan, state, device)
        except (torch.AcceleratorError, InputError):
            raise
        except WrongResult as wrong:
            raise _CannotCompile(f"The package would change the result: {wrong}") from None
        except Exception as error:
            raise _CannotCompile(f"Compiling the package failed: {summarise(error)}") from None
        return file.read_bytes()


def _check(
    package: Any, example: Workload, plan: ExamplePlan, state: Snapshot, device: torch.device
) -> None:
    dtypes = survey(example).dtypes | plan.lower_dtypes
    state.restore()
    check = CallCheck(example, state, device, dtypes, wider_dtypes(dtypes), has_live_weights=False)
    if check.why_blind:
        raise InputError(
            f"A package could not be checked: {check.why_blind}. Save the plan as .json."
        )
    if check.notes:
        warnings.warn(f"{check.notes[0]} So the package's check says little.", stacklevel=5)
    check.error(package)


def _has_kernels(plan: ExamplePlan) -> bool:
    return any(is_generated(resolve(site.steps)) for site in plan.sites)


def _without_kernels(plan: ExamplePlan) -> ExamplePlan:
    sites = (
        msgspec.structs.replace(it, steps=it.steps_without_kernels)
        if is_generated(resolve(it.steps))
        else it
        for it in plan.sites
    )
    return msgspec.structs.replace(plan, sites=tuple(sites))
