"""The steps of one process in a trace, and what its host and its GPU did in them."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from statistics import median
from typing import NamedTuple, TypeVar

from profiler.explain.steps.intervals import Intervals, Timed, covered_by, layered, union
from profiler.explain.steps.pacing import paced_steps
from profiler.trace.events import DeviceEvent, Launch, Op, Trace
from profiler.trace.ranks import pid_of
from profiler.trace.spans import SpanKind, span_kind

FORWARD, BACKWARD, OPTIMISER, OTHER = "forward", "backward", "optimiser", "other"
DATA, COPIES, COMMUNICATION = "data loading", "copies", "communication"
COMPILING, SYNCS, PYTHON = "compiling", "syncs", "Python"

_BACKWARD_OP = re.compile(r"^autograd::engine|Backward\d*$|::AccumulateGrad$")
_COPY = re.compile(r"Memcpy (?!DtoD)|Copy(HostToDevice|DeviceToHost)")
_COLLECTIVE = re.compile(r"(void )?(nccl|rccl)")
_MAX_GAP_NS = 1_000_000  # A longer time between two forward ops is not the model's own.
_MIN_STALL_NS = 300_000  # A card gives each process that shares it a millisecond or two.
_WARM_UP_FACTOR = 3  # A first step that is this many times as long as the others is a warm-up.
_START = attrgetter("start")
_T = TypeVar("_T", Op, Launch)


class Window(NamedTuple):
    """One step. A trace with no steps has one window, with no number."""

    number: int | None
    start: int
    end: int


class Loop:
    """In a trace that merges several processes, this is the first one, and its busiest GPU."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        hosts = {pid_of(step.thread) for step in trace.steps} or {
            pid_of(thread) for thread in {launch.thread for launch in trace.launches}
        }
        self._pid = min(hosts) if len(hosts) > 1 else None
        self.ops, self.launches = self._own(trace.ops), self._own(trace.launches)
        self.lines = self._own(trace.lines)
        self.spans: dict[SpanKind | None, list[Op]] = defaultdict(list)
        for span in self._own(trace.spans):
            self.spans[span_kind(span.name)].append(span)
        self.events = trace.events
        if self._pid:
            self.events = [
                e for e in trace.events if e.launch and pid_of(e.launch.thread) == self._pid
            ]
        if len(devices := Counter(map(attrgetter("device"), self.events))) > 1:
            [(busiest, _)] = devices.most_common(1)
            self.events = [event for event in self.events if event.device == busiest]

    def _own(self, events: list[_T]) -> list[_T]:
        return [it for it in events if pid_of(it.thread) == self._pid] if self._pid else events

    @cached_property
    def windows(self) -> list[Window]:
        """On the host: the profiler's steps, or those between updates, or else the whole trace."""
        steps = [it for it in self.trace.steps if not self._pid or pid_of(it.thread) == self._pid]
        if steps:
            windows = [Window(step.number, step.start, step.end) for step in steps]
            return windows[:-1] if self._is_left_over(windows) else windows
        if len(ends := self._update_ends()) > 1:
            return [Window(number, *step) for number, step in enumerate(pairwise(ends), 1)]
        return self.extent

    @cached_property
    def extent(self) -> list[Window]:
        """One window from the first event to the last, if there are any."""
        on_host: list[Timed] = [*self._outer_ops, *self.launches, *self.trace.spans]
        starts = [*map(_START, on_host), *map(_START, self.events[:1])]
        ends = [it.end for it in on_host] + [it.start + it.duration for it in self.events]
        return [Window(None, min(starts), max(ends))] if starts else []

    def _is_left_over(self, windows: list[Window]) -> bool:
        """Stopping the profiler just after its `step()` leaves a last step with no work in it."""

        def has_work(window: Window) -> bool:
            return bool(starting_in(self.ops, window) or starting_in(self.launches, window))

        return len(windows) > 1 and has_work(windows[-2]) and not has_work(windows[-1])

    def _update_ends(self) -> list[int]:
        """Updates that run inside a backward pass, from its hooks, end with that pass."""
        if not (updates := self.spans[SpanKind.UPDATE]):
            return []
        _, backward = self._passes
        ends = set()
        for start, end in covered_by(it for it in updates if it.name == updates[0].name):
            ends.add(
                backward.ends[bisect_right(backward.ends, start)] if start in backward else end
            )
        return sorted(ends)

    @cached_property
    def whole(self) -> "Loop | None":
        """The loop that this one's steps were selected from."""
        return Loop(self.trace.whole) if self.trace.whole else None

    @cached_property
    def paced(self) -> list[Window]:
        """The windows, moved to when their work was done. The host can be far ahead of the GPU."""
        if not (self.events and self.has_steps):
            return self.windows
        if self.whole:  # The steps before these may have left work for the GPU.
            every = {window.number: window for window in self.whole.paced}
            return [every.get(window.number, window) for window in self.windows]
        return [Window(*each) for each in paced_steps(self.windows, self.events)]

    @property
    def has_steps(self) -> bool:
        """Whether the windows are steps."""
        return bool(self.windows) and self.windows[0].number is not None

    @cached_property
    def steady(self) -> list[Window]:
        """The windows without a first step that is a warm-up."""
        lengths = [window.end - window.start for window in self.paced]
        return self.windows[1:] if is_warm_up(lengths) else self.windows

    @property
    def paced_steady(self) -> list[Window]:
        """When the work of the steady steps was done."""
        return self.paced[len(self.paced) - len(self.steady) :]

    def in_steady_steps(self, events: Sequence[_T]) -> list[_T]:
        """Returns those of the events, which are in order, that begin in a steady step."""
        return [event for it in self.steady for event in starting_in(events, it)]

    def time_in(self, *kinds: SpanKind) -> Intervals:
        """Returns when the host was doing any of these."""
        return covered_by(span for kind in kinds for span in self.spans[kind])

    @cached_property
    def _outer_ops(self) -> list[Op]:
        if not any(name.startswith("Optimizer.") for name in self.trace.op_names):
            return [op for op in self.ops if op.parent is None]
        # In an old trace an update is an op, and its closure's ops lie inside it.
        ops = [op for op in self.ops if not op.name.startswith("Optimizer.")]
        return [op for op in ops if not op.parent or op.parent.name.startswith("Optimizer.")]

    @cached_property
    def phases(self) -> dict[str, Intervals]:
        """When the host was in each phase. Where two overlap, the earlier entry counts."""
        forward, backward = self._passes
        updating = self._without_closures(self.time_in(SpanKind.UPDATE))
        # What lies between a backward pass and its update, such as clipping, is no forward pass.
        between, previous_end = [], 0
        for start, end in updating:
            index = bisect_right(backward.ends, start)
            if index and backward.ends[index - 1] > previous_end and start not in backward:
                between.append((backward.ends[index - 1], start))
            previous_end = end
        return {
            COMPILING: self.time_in(SpanKind.COMPILE),
            DATA: self.time_in(SpanKind.DATA),
            OPTIMISER: union([*updating, *self.time_in(SpanKind.ZERO_GRAD)]),
            BACKWARD: backward,
            OTHER: union(between),
            FORWARD: forward,
        }

    @cached_property
    def _passes(self) -> tuple[Intervals, Intervals]:
        """When the host ran ops outside a backward pass, and when inside one."""
        ops = self._outer_ops
        backward = {name for name in {op.name for op in ops} if _BACKWARD_OP.search(name)}
        runs: dict[bool, list[list[int]]] = {True: [], False: []}
        run, was_backward = [0, 0], None
        for op in ops:
            is_backward = op.name in backward
            if is_backward == was_backward and (is_backward or op.start - run[1] < _MAX_GAP_NS):
                run[1] = max(run[1], op.end)
            else:
                run, was_backward = [op.start, op.end], is_backward
                runs[is_backward].append(run)
        outside, inside = (union((start, end) for start, end in runs[key]) for key in (False, True))
        return outside, inside

    def _without_closures(self, updates: Intervals) -> Intervals:
        """Returns the optimisers' own time. `step(closure)` runs both passes within an update.

        A closure ends with its backward pass. A further one, as in L-BFGS, begins with the next op
        that autograd has numbered, since the optimiser's own ops run without gradients.
        """
        _, backward = self._passes
        own = []
        for start, end in updates:
            first, last = (bisect_left(backward.starts, time) for time in (start, end))
            for index in range(first, last - 1):
                gap = Window(None, backward.ends[index], backward.starts[index + 1])
                numbered = (op for op in starting_in(self.ops, gap) if op.sequence is not None)
                own.append((gap.start, next(numbered, gap).start))
            own.append((backward.ends[last - 1] if last > first else start, end))
        return union(own)

    @cached_property
    def _by_kind(self) -> tuple[list[DeviceEvent], list[DeviceEvent], list[DeviceEvent]]:
        names = {event.name for event in self.events}
        copies, collectives = ({*filter(it.match, names)} for it in (_COPY, _COLLECTIVE))
        transfers = copies | collectives
        return (
            [event for event in self.events if event.name not in transfers],
            [event for event in self.events if event.name in copies] if copies else [],
            [event for event in self.events if event.name in collectives] if collectives else [],
        )

    @property
    def copies(self) -> list[DeviceEvent]:
        """The copies to and from the GPU."""
        return self._by_kind[1]

    @cached_property
    def transfers(self) -> dict[str, Intervals]:
        """When the GPU was copying, and when it was communicating."""
        _, copies, collectives = self._by_kind
        return {COPIES: on_device(copies), COMMUNICATION: on_device(collectives)}

    @cached_property
    def computing(self) -> dict[str, Intervals]:
        """When the GPU was computing, by the phase that launched the work. No two overlap."""
        cuts, names = layered(self.phases, OTHER)
        times: dict[str, tuple[list[int], list[int]]] = {name: ([], []) for name in {*names}}
        lists, busy_until = [times[name] for name in names], -1 << 80
        for event in self._by_kind[0]:  # A large trace spends its time here.
            start = event.start
            if (end := start + event.duration) > busy_until:
                launch = event.launch or event.op
                starts, ends = lists[bisect_right(cuts, launch.start) if launch else 0]
                starts.append(start if start > busy_until else busy_until)
                ends.append(end)
                busy_until = end
        return {name: Intervals(*each) for name, each in times.items() if each[0]}

    @cached_property
    def stalls(self) -> Intervals:
        """When the GPU ran none of this process's work, though it had been given some."""
        # The two clocks can differ, and the shortest wait for a launch says by how much.
        waits = (event.start - event.launch.start for event in self.events if event.launch)
        latency, stalls, busy_until = min(waits, default=0), [], None
        for event in self.events:
            start = event.start
            if busy_until is not None and start - busy_until > _MIN_STALL_NS and event.launch:
                given = max(busy_until, event.launch.end + latency)
                stalls += [(given, start)] if start - given > _MIN_STALL_NS else []
            busy_until = max(start + event.duration, busy_until or start)
        return union(stalls)

    def computing_within(self, start: int, end: int) -> int:
        """Returns how long the GPU computed between these times."""
        return sum(each.within(start, end) for each in self.computing.values())

    @cached_property
    def samples_and_frames(self) -> tuple[list[Op], list[Op]]:
        """The user's lines that were sampled at one moment, and those that span a whole call."""
        samples = [line for line in self.lines if line.start == line.end]
        return samples, [line for line in self.lines if line.start < line.end]

    def users_line(self, events: Sequence[Timed]) -> str | None:
        """Returns the place in the user's code that these events mostly ran under, if known."""
        lines, votes = self.lines, Counter[str]()
        longest = sorted(events, key=lambda event: event.start - event.end)[:500] if lines else []
        # A sample lies inside its event, and a recorded frame lies around it.
        samples, frames = self.samples_and_frames
        for event in longest:
            votes.update(sample.name for sample in starting_in(samples, event))
            earlier = range(bisect_right(frames, event.start, key=_START) - 1, -1, -1)
            if around := next((frames[i] for i in earlier if frames[i].end >= event.end), None):
                votes[around.name] += event.end - event.start
        return votes.most_common(1)[0][0] if votes else None


def is_warm_up(lengths: Sequence[float]) -> bool:
    """Returns whether the first of these steps is so long that it would distort their mean."""
    return len(lengths) > 1 and lengths[0] > _WARM_UP_FACTOR * max(median(lengths[1:]), lengths[-1])


def starting_in(events: Sequence[_T], stretch: Timed) -> Sequence[_T]:
    """Returns those of the events, which are in order, that begin within the stretch."""
    first, last = (bisect_left(events, time, key=_START) for time in (stretch.start, stretch.end))
    return events[first:last]


def on_device(events: Sequence[DeviceEvent]) -> Intervals:
    """Returns when any of these device events was running."""
    return union((event.start, event.start + event.duration) for event in events)
