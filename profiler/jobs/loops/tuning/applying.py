"""Applies plans to a script's modules in place, so that only the script's speed changes."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace

from profiler.errors import InputError, summarise
from profiler.jobs.loops.listeners import announce
from profiler.jobs.loops.model_calls import ModuleCalls
from profiler.jobs.loops.tuning.rehearsal import CannotTune, Rehearsal, own_calls
from profiler.jobs.loops.tuning.searching import give_memory_back
from profiler.jobs.loops.tuning.targets import ScriptCall, Targets
from profiler.runs.tuning import TunedModule
from profiler.torch_compat import is_recomputed
from profiler.tuning.plan import Plan
from profiler.tuning.plan_files import read_plan
from profiler.tuning.runtime.in_place import hand_over, take_over_classes
from profiler.tuning.runtime.placing import part_for
from profiler.tuning.runtime.preparing import checked_runner, require_weights
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Function
from profiler.tuning.runtime.runner import Runner
from profiler.workload.building import is_out_of_memory

_CALLS_TO_SEE_ALL = 4  # By now a step has passed, and each twin of the module has been called.
_MAX_CALLS = 2000  # A part of the plan that has met no module by now is for another script.


class GuestRunner(Runner):
    """Runs a plan that the script's own code has not asked for.

    It gives no warnings and is in no copy or checkpoint. If it fails, the module runs as written.
    """

    goes_with_copies = False

    def __init__(self, plan: Plan, compiled: Runner | None = None) -> None:
        """It takes over what `compiled` has built for the same sites."""
        super().__init__(plan)
        self.failure = ""
        if compiled:
            for example in plan.examples:
                tracer = compiled.programs.pop(example.input_shapes).tracer
                tracer.compiling_calls = 0
                self.use(Program(example, plan.training, self.fall_back, tracer))
            self.any_size, compiled.any_size.on_fallback = compiled.any_size, self.fall_back
            take_over_classes(self, compiled)
            compiled.close()

    def __call__(
        self, function: Function, module: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """Returns `function(module, *args, **keywords)`."""
        if self.failure:
            return function(module, *args, **keywords)
        try:
            return super().__call__(function, module, args, keywords)
        except Exception as error:
            if is_recomputed() and not is_out_of_memory(error):  # A checkpoint stops by raising.
                raise
            failure = summarise(error)
            if is_out_of_memory(error):
                self.reset()
        result = function(module, *args, **keywords)  # If the fault is the script's, this raises.
        self.failure = failure
        self.close()
        return result

    def fall_back(self, how: str, why: str, warn: bool = True) -> None:
        """Counts a call that runs in a slower way than the plan says."""
        super().fall_back(how, why, warn=False)


def row_of(call: ScriptCall) -> TunedModule:
    """Returns the record of a module that has no plan yet."""
    return TunedModule(
        name=call.name.path,
        is_variable=call.name.is_variable,
        type=type(call.module).__name__,
        training=call.training,
    )


def part_for_call(call: ScriptCall, plan: Plan) -> Plan | None:
    """Returns the part of a plan that is for this module in this mode, if there is one."""
    part = part_for(call.module, plan, call.training)
    if not plan.module:  # It is not from a script, and may be for one layer or for a method.
        with suppress(InputError):
            require_weights(call.module, plan)
            part = replace(plan, method="forward")
    return part if part and part.training == call.training else None


def checked(call: ScriptCall, plan: Plan) -> GuestRunner:
    """Compiles a plan and checks it on a copy. With no room for that, the plan runs uncompiled."""
    try:
        if not Rehearsal(call).has_room_for_calls():
            examples = tuple(it.without_call_rewrites() for it in plan.examples)
            any_size = plan.any_size and plan.any_size.without_call_rewrites()
            return GuestRunner(replace(plan, examples=examples, any_size=any_size))
        with own_calls(call):
            runner = checked_runner(call.module, Runner(plan), call.example, call.device)
        return GuestRunner(runner.plan, runner)
    finally:
        give_memory_back(call.device)


class PlanFollower:
    """Gives each module that a plan is for its part, just before its first call in that mode."""

    def __init__(
        self, text: bytes, calls: ModuleCalls, report: Callable[[list[TunedModule]], None]
    ) -> None:
        self._plan, self._report = (plan := read_plan(json.loads(text))), report
        self._unplaced = {(it.module, it.training) for it in plan.parts}
        self._rows: dict[int, TunedModule] = {}
        self._counts = Counter[int]()
        self.targets = Targets(calls, self._on_call)

    def _on_call(self, call: ScriptCall) -> None:
        key = id(call.module)
        if key not in self._rows and (part := part_for_call(call, self._plan)):
            self._rows[key] = self._apply(call, part)
            self._counts.clear()
            if part.module or not self._rows[key].reason:
                self._unplaced.discard((part.module, part.training))
            self._report([*self._rows.values()])
        self._counts[key] += 1
        is_over = not self._unplaced and self._counts[key] >= _CALLS_TO_SEE_ALL
        if is_over or self._counts.total() >= _MAX_CALLS:
            self.targets.close()

    def _apply(self, call: ScriptCall, part: Plan) -> TunedModule:
        row = row_of(call)
        call.keep_inputs()
        announce("record")  # This ends a recording of ours, which the check would be part of.
        try:
            if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise CannotTune("the script first calls it while it captures a CUDA graph")
            hand_over(call.module, checked(call, part))
        except CannotTune as error:
            row.reason = str(error)
        return row
