"""The stand-in for a module that is being trained. It calls the user's own module, not a copy."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from profiler.tuning.runtime.dispatch import by_position, is_training
from profiler.tuning.runtime.drop_in import DropIn
from profiler.tuning.runtime.flattening import flatten_call
from profiler.tuning.runtime.plan import Plan, nearest_plan
from profiler.tuning.training_runtime.first_step import check_first_step
from profiler.tuning.training_runtime.pass_check import convolutions_use_tf32
from profiler.tuning.training_runtime.step import StepProgram


class TrainingDispatcher:
    """Sends each training call to its plan's program, and any other call to the original."""

    def __init__(self, original: Any, plans: Sequence[Plan]) -> None:
        self.original = original
        self.plans = [] if all(plan.changes_nothing for plan in plans) else list(plans)
        self._programs: dict[tuple[int, bool], StepProgram] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own programs."""
        return vars(self) | {"_programs": {}}

    def forget(self) -> None:
        """Does nothing, since no program holds a weight."""

    def adopt(self, program: StepProgram) -> None:
        """Keeps a program that has been built for one of the plans, under the current flags."""
        program.may_fall_back = True
        self._programs[self.plans.index(program.plan), convolutions_use_tf32()] = program

    def prepare(self, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Compiles and checks the plan for a call like this one. A wrong one is not used."""
        args, keywords = by_position(self.original, args, keywords)
        tensors, _ = flatten_call(args, keywords)
        plan = next((it for it in self.plans if it.was_tuned_for(tensors)), None)
        if not (plan and plan.call_rewrites and is_training(self.original)):
            return
        try:
            check_first_step(program := StepProgram(plan), self.original, args, keywords)
            self.adopt(program)
        except ValueError as error:
            warnings.warn(f"The tuned module runs uncompiled, since {error}.", stacklevel=4)
            self.plans = [it._replace(call_rewrites=()) for it in self.plans]

    def __call__(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Returns what the original does."""
        original = self.original
        is_step = is_training(original) or not isinstance(original, torch.nn.Module)
        if not (self.plans and is_step and torch.is_grad_enabled()):
            return original(*args, **keywords)
        if keywords:
            args, keywords = by_position(original, args, keywords)
        tensors, _ = flatten_call(args, keywords)
        plan = nearest_plan(self.plans, tensors)
        key = self.plans.index(plan), convolutions_use_tf32()
        program = self._programs.get(key) or self._programs.setdefault(key, StepProgram(plan))
        if plan.was_tuned_for(tensors):
            return program(original, args, keywords)
        # Another shape, such as an epoch's last batch, is not worth compiling. It may need the
        # memory that the CUDA graphs hold.
        program.release_graphs()
        return program.uncompiled(original, args, keywords)


def apply_training_plans(
    module: Any, plans: Sequence[Plan], args: Sequence[Any] = (), keywords: Mapping[str, Any] = {}
) -> DropIn:
    """Returns a stand-in that trains the module's own parameters, ready for a call like this."""
    if isinstance(module, DropIn):
        module = module._dispatcher.original
    tuned = DropIn(module, plans, TrainingDispatcher)
    tuned._dispatcher.prepare(args, dict(keywords))
    return tuned
