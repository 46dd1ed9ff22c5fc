"""Takes a loop through its phases: it settles, is timed, is recorded, and is timed again.

The first timing is short, so that a short loop is still recorded. The second makes it precise, and
watches for a costly step that comes round. The phases are generators: each `yield` lets one step
pass, and says what that step is good for.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import replace

from profiler.jobs.loops.costly_steps import (
    Cycle,
    find_cycle,
    is_beyond_chance,
    is_worth_waiting,
    share_of,
)
from profiler.jobs.loops.live_facts import live_facts
from profiler.jobs.loops.raw import RawRecording, Steps, Timing, save_raw
from profiler.jobs.loops.schedule import Schedule, is_steady, schedule_after
from profiler.jobs.loops.step_clock import Mark, StepClock, StepTime
from profiler.jobs.loops.step_log import Entry, StepLog, Use
from profiler.jobs.loops.tracing import Recording, Tracer
from profiler.measure.collectors.trace import tracing_slows_process
from profiler.measure.environment import describe_environment, device_uuid

TIMING_S = 1.5
_MIN_TIMED_STEPS, _MAX_TIMED_STEPS = 3, 1000
# Each pair is steps and seconds. The watch for a costly step ends once every pair has reached one
# of its two limits.
_WATCHES = [(36, 15), (110, 5)]
_SECOND_SIGHTING = 150, 30  # After one costly step, the watch goes on this much longer for another.
_LEAST_RECORDED_SHARE = 0.2  # A recorded step with less of the expected extra time was not costly.
_STEPS_BETWEEN_LOOKS, _MAX_REFUTED = 8, 2
_MAX_TRYING_S = 20  # It waits this long for other profilers, and tries this long to record.
_MIN_PATIENCE_S, _PATIENCE_IN_STEPS = 3, 10
_OTHER_PROFILER = (
    "The program's own profiler was in use, and torch allows only one, so the steps were only "
    "timed. Turn it off, or give its trace to `fuseprof trace`."
)
_CUT_SHORT = "No step could be recorded: each ended on another thread, or took far too long."

Phase = Iterator[Use]


def new_raw(key: str, step_is: str, device: torch.device) -> RawRecording:
    """Returns the record of a process that has not been measured yet."""
    return RawRecording(
        key=key,
        pid=os.getpid(),
        started_ns=time.time_ns(),
        environment=describe_environment(device, None, cold=False),
        device_uuid=device_uuid(device),
        step_is=step_is,
    )


class Recorder:
    """Call `end_step` after each step until `done` is true, and `finish` in any case.

    If `raw.per_call` is set, also call `begin_step` on each step's own thread. `share` gets this
    process's schedule, if it has one yet, and returns the one that its ranks have agreed on. With
    `timing_s`, the steps are timed for that long, and no costly one is waited for.
    """

    def __init__(
        self,
        scratch: Path,
        raw: RawRecording,
        clock: StepClock,
        tracer: Tracer,
        steps: int | None = None,
        share: Callable[[Schedule | None], Schedule | None] = lambda own: own,
        timing_s: float | None = None,
    ) -> None:
        self._scratch, self.raw, self._clock, self._tracer = scratch, raw, clock, tracer
        self._steps, self._share, self._timing_s = steps, share, timing_s
        self._device = torch.device(raw.environment.device)
        self._log, self._thread = StepLog(), threading.local()
        self._start: Mark | None = None
        self._recording: Recording | None = None
        self._wanted: Steps | None = None  # The next call that begins is recorded into this.
        self._cycle: Cycle | None = None
        self._usual, self._costly, self._their_starts = Steps(), Steps(), tracer.their_starts
        self._yielded_s, self._gave_up = 0.0, False
        self._phases = self._all_phases()
        self._use = next(self._phases)
        self.done, raw.scratch_name = False, scratch.name
        save_raw(scratch, raw)

    def begin_step(self) -> None:
        """Notes that a step begins on this thread, unless one has begun there already."""
        if getattr(self._thread, "start", None):
            return
        if self._wanted and (recording := self._open(self._wanted)):
            recording.start()
        self._thread.start = self._mark()

    def end_step(self) -> None:
        """Notes that a step has ended, and moves on to the next phase if it is time."""
        self.raw.steps_seen += 1
        start = vars(self._thread).pop("start", None) or self._start
        self._start = end = self._mark()
        theirs = self._tracer.is_theirs_on or self._tracer.their_starts != self._their_starts
        self._their_starts = self._tracer.their_starts
        disturbed = theirs or (self._use == Use.TIMING and self._tracer.is_open)
        if start and not (theirs and len(self._log.entries) > _MAX_TIMED_STEPS):
            use = Use.NOTHING if disturbed and self._use != Use.SETTLING else self._use
            self._log.entries.append(Entry(self.raw.steps_seen, use, start, end))
        if self._tracer.is_theirs_on:  # Whatever we did now would show in its trace.
            self._yielded_s += end.host_s - (start or end).host_s
            if self._yielded_s > _MAX_TRYING_S:
                self.finish()
        elif following := next(self._phases, None):
            self._use = following
        else:
            self.finish()

    def finish(self) -> None:
        """Saves what there is. The loop may have ended, or failed, at any point."""
        if not self.done:
            self.done = True
            self._tracer.abandon()
            self._save()

    def _all_phases(self) -> Phase:
        yield Use.SETTLING
        schedule = None
        while not schedule:
            yield Use.SETTLING
            steps = [entry.on_host for entry in self._log.entries]
            own = schedule_after(steps, self.raw.steps_seen, self._clock.loading, self._steps)
            schedule = self._share(own)
        self.raw.settled = is_steady(steps)
        while self.raw.steps_seen < schedule.last_timed:
            yield Use.TIMING
        self._save()
        yield from self._record_usual(schedule)
        self._save()
        if not (self._usual.recorded and tracing_slows_process(self._device)):
            yield from self._recover(schedule)
            yield from self._watch(schedule)

    def _record_usual(self, schedule: Schedule) -> Phase:
        """A recording that is cut short keeps its whole steps, and the next one adds to them."""
        deadline = time.monotonic() + _MAX_TRYING_S
        while (missing := schedule.recorded - len(self._usual.recorded)) > 0:
            self._gave_up = time.monotonic() > deadline
            if self._gave_up or (self._recording and self._recording.failure):
                return
            yield from self._record(self._usual, schedule.draining, missing)

    def _record(self, into: Steps, warm_up: int, count: int) -> Phase:
        """Makes one attempt. If no recording can be opened, one step passes."""
        if self.raw.per_call:
            self._wanted = into
            yield Use.NOTHING
            self._wanted = None
            if (recording := self._recording) and recording.is_on_this_thread:
                self._end_recorded_step(recording, is_last=True)
            return
        if not (recording := self._open(into)):
            yield Use.TIMING
            return
        self._restart_clock()
        for _ in range(warm_up):
            yield Use.NOTHING
            recording.end_warm_up_step()
        if recording.abandoned or recording.stopped.is_set():
            return
        recording.start()
        self._restart_clock()
        for left in reversed(range(count)):
            yield Use.RECORDING
            if not self._end_recorded_step(recording, is_last=not left):
                break
        self._restart_clock()

    def _open(self, into: Steps) -> Recording | None:
        if not self._tracer.is_free:
            return None
        longest_s = max((it.on_host.seconds for it in self._log.entries[-200:]), default=0)
        patience_s = max(_MIN_PATIENCE_S, _PATIENCE_IN_STEPS * longest_s)
        self._recording = self._tracer.open(self._device, into, patience_s)
        return self._recording

    def _end_recorded_step(self, recording: Recording, is_last: bool) -> bool:
        """Returns whether the recording goes on."""
        if not (recording.abandoned or recording.stopped.is_set()):
            recording.end_step(self.raw.steps_seen, is_last)
        if is_last or recording.abandoned:
            recording.stop()
        return not recording.stopped.is_set()

    def _mark(self) -> Mark:
        """Under the program's own profiler, the GPU is left alone."""
        return self._clock.mark(torch.device("cpu") if self._tracer.is_theirs_on else self._device)

    def _restart_clock(self) -> None:
        """Keeps a pause of our own out of the next step."""
        self._start = self._mark()

    def _recover(self, schedule: Schedule) -> Phase:
        """Lets the workers' lead be used up, and the other ranks finish saving their traces."""
        for _ in range(schedule.draining + (self.raw.rank is not None)):
            yield Use.NOTHING

    def _watch(self, schedule: Schedule) -> Phase:
        """Times further steps, and records a costly one if such a step comes round."""
        refuted: list[Cycle] = []
        first, began = self.raw.steps_seen, time.monotonic()
        first_timing = [it.on_host.seconds for it in self._log.entries if it.use == Use.TIMING]
        left_s = (self._timing_s or TIMING_S) - sum(first_timing)
        watches, sighted = [(_MAX_TIMED_STEPS, left_s), *([] if self._timing_s else _WATCHES)], None
        while True:
            steps, seconds = self.raw.steps_seen - first, time.monotonic() - began
            over = all(steps >= most or seconds >= most_s for most, most_s in watches)
            over &= steps % (self._clock.loading.workers or 1) == 0
            if over and self._cycle and not self._costly_step_stands():
                refuted.append(self._cycle)
                self._cycle = None
            if over and self._cycle and not self._is_cycle_certain():
                yield from self._until_next(self._cycle)
                continue
            # Early on, noise can pass for a cycle. Some attempts are kept for when all is known.
            attempts = _MAX_REFUTED * (2 if over else 1)
            searching = not (self._timing_s or self._cycle) and len(refuted) < attempts
            if searching and (over or steps % _STEPS_BETWEEN_LOOKS == 0):
                timed, others = self._log.costs_s(wait=over)
                if cycle := find_cycle(timed, others, refuted):
                    yield from self._record_costly(cycle, schedule)
                    refuted += [] if self._cycle else [cycle]
                    continue
                if over and not sighted and (sighted := is_worth_waiting(timed)):
                    watches.append((steps + _SECOND_SIGHTING[0], seconds + _SECOND_SIGHTING[1]))
                    over = False
                self._restart_clock()
            if over:
                return
            yield Use.TIMING

    def _until_next(self, cycle: Cycle) -> Phase:
        """Times the steps up to and including the cycle's next one."""
        self._restart_clock()
        number = cycle.next_from(self.raw.steps_seen + 1)
        while self.raw.steps_seen < number:
            yield Use.TIMING

    def _is_cycle_certain(self) -> bool:
        assert self._cycle
        return is_beyond_chance(self._cycle, self._log.costs_s(wait=True)[0])

    def _record_costly(self, cycle: Cycle, schedule: Schedule) -> Phase:
        """Records the cycle's next step, and keeps the cycle if that step was costly too."""
        self._restart_clock()
        warm_up = 0 if self.raw.per_call else 1
        number = cycle.next_from(self.raw.steps_seen + 1 + warm_up)
        while self.raw.steps_seen + 1 + warm_up < number:
            yield Use.TIMING
        self._costly = Steps()
        yield from self._record(self._costly, warm_up, 1)
        self._cycle = cycle
        if self._costly_step_stands():
            self._save()
        else:
            self._cycle = None
        yield from self._recover(schedule)

    def _costly_step_stands(self) -> bool:
        """Returns whether every step of the cycle has been costly, the recorded one included."""
        if not (self._cycle and self._costly.recorded):
            return False
        (timed, others), cycle = self._log.costs_s(wait=True), self._cycle
        if not share_of(cycle, timed, others):
            return False
        extra_s = min(s for n, s in timed.items() if cycle.holds(n)) - median(timed.values())
        traced = [it for it in self._usual.recorded if not cycle.holds(it.number)]
        usual_ns = median([it.end_ns - it.start_ns for it in traced] or [0])
        [step] = self._costly.recorded
        traced_extra_s = (step.end_ns - step.start_ns - usual_ns) / 1e9
        return cycle.holds(step.number) and traced_extra_s > _LEAST_RECORDED_SHARE * extra_s

    def _save(self) -> None:
        raw, log = self.raw, self._log
        timed, every = log.true_times(Use.TIMING), [*log.times(*Use).values()][1:]
        if len(timed) < _MIN_TIMED_STEPS:  # The loop ended early, so these will have to do.
            settling = [*log.times(Use.SETTLING).items()]
            timed = dict(settling[1:]) | timed or dict(settling)
        raw.usual, raw.costly, raw.period = replace(self._usual), None, None
        if self._cycle and self._costly_step_stands() and self._is_cycle_certain():
            costly = [timed.pop(number) for number in [*filter(self._cycle.holds, timed)]]
            raw.costly, raw.period = self._costly, self._cycle.period
            self._sum_up(raw.costly, costly, costly)
            kept = [step for step in raw.usual.recorded if not self._cycle.holds(step.number)]
            raw.usual.recorded = kept
        self._sum_up(raw.usual, [*timed.values()], every)
        raw.warnings = self._warnings(bool(log.times(Use.TIMING)))
        # A script may set its flags after its first step.
        raw.environment = describe_environment(self._device, None, cold=False)
        save_raw(self._scratch, raw)

    def _sum_up(self, steps: Steps, timed: list[StepTime], every: list[StepTime]) -> None:
        steps.timing = Timing.of([1e6 * step.seconds for step in timed])
        steps.live = live_facts(timed, every, self._clock.loading)

    def _warnings(self, timed_alone: bool) -> list[str]:
        if self._recording and self._recording.failure:
            return [self._recording.failure]
        if self._usual.recorded:
            return []
        if self._yielded_s:
            slowed = ["That profiler was on in the timed steps, so the median is too high."]
            return [_OTHER_PROFILER, *([] if timed_alone else slowed)]
        return [_CUT_SHORT] if self._gave_up else []
