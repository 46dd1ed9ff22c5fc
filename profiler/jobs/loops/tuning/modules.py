"""The modules of a script that `--tune` has looked at, and the plan that each is to get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from profiler.jobs.loops.tuning.applying import GuestRunner, checked, part_for_call, row_of
from profiler.jobs.loops.tuning.rehearsal import CannotTune, Rehearsal
from profiler.jobs.loops.tuning.searching import search, within_memory
from profiler.jobs.loops.tuning.targets import ScriptCall
from profiler.runs.tuning import TunedModule
from profiler.tuning.plan import Plan
from profiler.tuning.runtime.in_place import detach, hand_over, runners_of
from profiler.tuning.runtime.placing import kind_of

_MIN_SHARE = 0.03  # A module with less of the convolutions' work is not worth a search.


@dataclass
class _Tuned:
    module: torch.nn.Module
    row: TunedModule
    runner: GuestRunner


class ModuleSet:
    """Nothing in the script changes until `apply`. `show` gets a line of progress."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._rows, self._tuned = show, list[TunedModule](), list[_Tuned]()
        self.plan: Plan | None = None

    def search(
        self, calls: Sequence[ScriptCall], device: torch.device, budget_s: float | None
    ) -> None:
        """Tunes the modules that hold the work. Twins share a plan, and all share the budget."""
        step_bytes = 0
        if device.type == "cuda":
            step_bytes = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(
                device
            )
        rehearsals = []
        for call in calls:
            try:
                rehearsals.append(Rehearsal(call))
            except CannotTune as error:
                self._rows.append(replace(row_of(call), reason=str(error)))
        total = sum(it.work for it in rehearsals)
        wanted = [it for it in rehearsals if it.work >= _MIN_SHARE * total]
        parts: dict[object, Plan] = {}
        for rehearsal in sorted(wanted, key=lambda it: -it.work):
            call = rehearsal.call
            self._rows.append(row := row_of(call))
            try:
                if twin := parts.get(key := (kind_of(call.module), call.training)):
                    runner = checked(call, twin)
                else:
                    share_s = budget_s and budget_s * rehearsal.work / total
                    row.tuning, found = search(rehearsal, share_s, self._show)
                    if found.plan.changes_nothing:
                        raise CannotTune("no rewrite that was tried makes it faster")
                    parts[key] = within_memory(row.tuning, found, device, step_bytes)
                    runner = GuestRunner(parts[key], found)
                self._tuned.append(_Tuned(call.module, row, runner))
            except CannotTune as error:
                row.reason = str(error)
        if parts:
            first, *others = parts.values()
            self.plan = replace(first, others=tuple(others))

    def follow(self, calls: Sequence[ScriptCall], plan: Plan) -> bool:
        """Prepares the plan that another rank has found, and returns whether that succeeded."""
        try:
            for call in calls:
                if part := part_for_call(call, plan):
                    self._tuned.append(_Tuned(call.module, row_of(call), checked(call, part)))
        except CannotTune:
            return False
        return True

    @property
    def why_no_plan(self) -> str:
        """Sums up why no module has a plan."""
        if len(self._rows) == 1:
            return f"{self._rows[0].name} got no plan: {self._rows[0].reason}"
        if self._rows:
            return "none of its modules got a plan"
        return "its steps call no module with a convolution, or only inside a compiled function"

    def apply(self) -> None:
        """Puts each plan on its module."""
        for each in self._tuned:
            hand_over(each.module, each.runner)

    def undo(self) -> None:
        """Leaves each module as it was written."""
        for each in self._tuned:
            if each.runner in runners_of(each.module).values():
                detach(each.module)
            each.runner.close()

    def failure(self) -> str:
        """Says why a plan has stopped running, if one has."""
        failed = (it for it in self._tuned if it.runner.failure)
        return next(
            (f"the plan for {it.row.name} failed: {it.runner.failure}" for it in failed), ""
        )

    def rows(self) -> list[TunedModule]:
        """Returns the record of each module, with the calls that have run in a slower way."""
        for each in self._tuned:
            if each.row.tuning:
                each.row.tuning.fallbacks = dict(each.runner.fallbacks)
        return self._rows
