"""Says which part of the memory each allocation is, and how much each part holds over time."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from profiler.explain.attribution.conv_calls import ConvCall, conv_calls
from profiler.explain.memory.records import (
    ACTIVATIONS,
    GRADIENTS,
    INPUTS,
    STATE,
    TEMPORARIES,
    UNCLASSED,
    adding_up,
)
from profiler.explain.memory.weights import gradient_sizes, implied_weights
from profiler.explain.steps.intervals import layered
from profiler.explain.steps.loop import BACKWARD, DATA, OPTIMISER, OTHER, Loop, Window
from profiler.trace.events import Allocation, Op, Trace
from profiler.trace.ranks import pid_of
from profiler.trace.spans import SpanKind

# Outside a model, what these ops make could be anything.
_FACTORY = re.compile(r"aten::(empty|zeros|ones|full|rand|arange|normal|to$|pin_memory|lift_fresh)")


class Moment(NamedTuple):
    """The memory just after one event. `parts` is valid only until the next moment is drawn."""

    event: Allocation
    total_bytes: int
    parts: Counter[str]  # These may add up to less or more than the total.
    workspace_bytes: int


class Ledger:
    """The memory of one device in one process: a GPU if there is one, and then the fullest."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.facts, self.loop = trace, trace.memory_facts, Loop(trace)
        self.device, events = _fullest_device(trace)
        self.failures = [it for it in events if it.failed]
        self.events = [it for it in events if not it.failed]
        self.made = [it for it in self.events if it.size_bytes > 0]
        self.has_addresses = {it.address for it in self.events} != {None}
        # A GPU's allocator reports its total. A CPU's knows only what a profiler has seen.
        self.has_totals = (
            self.device != "cpu"
            and (not self.facts or self.facts.is_whole_process)
            and {it.total_bytes is None for it in self.events} == {False}
        )
        self._released = {it.release: it for it in self.made if it.release}
        self._gradients = gradient_sizes(self.loop, self.made) if self.has_addresses else {}

    @cached_property
    def steps(self) -> list[Window]:
        """The steps in which memory was recorded."""
        if not (self.events and self.loop.has_steps):
            return []
        first, last = self.events[0].start, self.events[-1].start
        return [it for it in self.loop.windows if it.end > first and it.start <= last]

    @cached_property
    def workspaces(self) -> dict[Allocation, ConvCall]:
        """The allocations that a convolution made for itself."""
        calls = {*conv_calls(self.trace).values()}
        return {each: call for call in calls for each in call.workspace}

    @cached_property
    def kept(self) -> set[Allocation]:
        """The allocations that outlive the step after their own, and are never released."""
        last = self.steps[-1].start if len(self.steps) > 1 else None
        return {it for it in self.made if not it.release and last and it.start < last}

    @cached_property
    def parts(self) -> dict[Allocation, str]:
        """The part that each allocation belongs to."""
        if not self.has_addresses:
            return dict.fromkeys(self.made, UNCLASSED)
        held = {it.address: it.part for it in self.facts.held} if self.facts else {}
        known = {it: held.get(it.address or 0) for it in self.made if not it.release}
        known = {it: part for it, part in known.items() if part not in (UNCLASSED, ACTIVATIONS)}
        cuts, phases = layered(self.loop.phases, OTHER)
        return {
            it: known.get(it) or self._part(it, phases[bisect_right(cuts, it.start)])
            for it in self.made
        }

    def _part(self, made: Allocation, phase: str) -> str:
        end, called = made.release.start if made.release else None, called_op(made.op)
        if made in self._gradients:
            return GRADIENTS
        if called and end is not None and end <= called.end:
            return TEMPORARIES
        if phase == OPTIMISER:
            return STATE if end is None else TEMPORARIES
        if made in self.kept:
            return UNCLASSED
        if made in self._inputs[0] or phase == DATA or called in self._uploads:
            return INPUTS
        if phase == BACKWARD:
            return TEMPORARIES
        is_loose = called and not called.parent and _FACTORY.match(called.name)
        return UNCLASSED if is_loose and not self._is_in_model(made) else ACTIVATIONS

    @cached_property
    def _models(self) -> list[Op]:
        return [scope for scope in self.trace.scopes if not scope.parent]

    def _is_in_model(self, made: Allocation) -> bool:
        index = bisect_right(self._models, made.start, key=lambda scope: scope.start)
        return index > 0 and made.start < self._models[index - 1].end

    @cached_property
    def _uploads(self) -> set[Op | None]:
        """In a loop, the ops that copy to the GPU. Elsewhere they may be moving the weights."""
        events = self.loop.events if self.steps else []
        return {called_op(it.op) for it in events if it.op and "HtoD" in it.name}

    @cached_property
    def _inputs(self) -> tuple[set[Allocation], set[int]]:
        """What a model was given: its allocation, or its address if that is older."""
        by_address = defaultdict(list)
        for each in self.made:
            by_address[each.address].append(each)
        made, older = set(), set()
        for time, address in self.facts.inputs if self.facts else ():
            if earlier := [it for it in by_address[address] if it.start <= time]:
                made.add(earlier[-1])
            else:
                older.add(address)
        return made, older

    @cached_property
    def _older(self) -> dict[Allocation, tuple[str, int]]:
        """The releases of what was allocated before the trace, each with its part and bytes."""
        if not self.has_totals:
            return {}
        zeroing = self.loop.time_in(SpanKind.ZERO_GRAD)
        sizes = sorted({*self._gradients.values()})

        def counted(release: Allocation) -> tuple[str, int]:
            if release.start not in zeroing:
                return UNCLASSED, -release.size_bytes
            index = bisect_right(sizes, -release.size_bytes)
            return GRADIENTS, sizes[index - 1] if index else -release.size_bytes

        older = (it for it in self.events if it.size_bytes < 0 and it not in self._released)
        return {it: counted(it) for it in older}

    @cached_property
    def throughout(self) -> Counter[str]:
        """What is known of the memory that is held from before the trace until after it."""
        parts = Counter[str]()
        if self.facts:
            new = {it.address for it in self.made if not it.release}
            for it in self.facts.held:
                is_input = it.part == UNCLASSED and it.address in self._inputs[1]
                parts[INPUTS if is_input else it.part] += it.size_bytes * (it.address not in new)
        elif self.has_totals:
            first = self.events[0]
            room = (first.total_bytes or 0) - first.size_bytes
            room += sum(it.size_bytes for it in self._older)
            for name, size in implied_weights(self.loop, bool(self._gradients)).items():
                if name == STATE and STATE in self.parts.values():
                    continue  # The trace saw the optimiser make its state.
                if size > room:
                    break
                parts[name], room = size, room - size
        return +parts

    def own_bytes(self, made: Allocation) -> int:
        """Returns an allocation's bytes. For a gradient, the allocator's rounding is left out."""
        return self._gradients.get(made, made.size_bytes)

    def moments(self) -> Iterator[Moment]:
        """Yields the memory after each allocation and release."""
        parts, total, workspace = self.throughout.copy(), self.throughout.total(), 0
        for part, size in self._older.values():
            parts[part] += size
        for event in self.events:
            made = event if event.size_bytes > 0 else None
            for each, sign in ((self._released.get(event), -1), (made, 1)):
                if each:
                    parts[self.parts[each]] += sign * self.own_bytes(each)
                    total += sign * each.size_bytes
                    workspace += sign * each.size_bytes * (each in self.workspaces)
            if older := self._older.get(event):
                parts[older[0]] -= older[1]
            elif not self.has_addresses and not made:
                total += event.size_bytes
            allocated = event.total_bytes or 0 if self.has_totals else total
            yield Moment(event, allocated, parts, workspace)

    def parts_at(self, time: int) -> dict[str, int]:
        """Returns the parts at this time, which add up to what is allocated."""
        parts, total = self.throughout, self.throughout.total()
        for moment in self.moments():
            if moment.event.start > time:
                break
            parts, total = moment.parts.copy(), moment.total_bytes
        return adding_up(parts, max(total, 0))


def called_op(op: Op | None) -> Op | None:
    """Returns the outermost ATen op around this one, or else the op itself."""
    aten = [it for it in op.lineage() if it.name.startswith("aten::")] if op else []
    return aten[-1] if aten else op


def _fullest_device(trace: Trace) -> tuple[str, list[Allocation]]:
    if facts := trace.memory_facts:
        return facts.device, [it for it in trace.allocations if it.device == facts.device]
    groups = defaultdict(list)
    for event in trace.allocations:
        groups[event.device, pid_of(event.thread)].append(event)

    def fullness(key: tuple[str, str]) -> tuple[bool, int, int]:
        return key[0] != "cpu", max(it.total_bytes or 0 for it in groups[key]), len(groups[key])

    key = max(groups, key=fullness)
    return key[0], groups[key]


def ledger_of(trace: Trace) -> Ledger | None:
    """Returns the ledger of the whole trace that this one is part of, if it has memory events."""
    whole = trace.whole or trace
    return Ledger(whole) if whole.allocations or whole.memory_facts else None
