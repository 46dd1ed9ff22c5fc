"""Takes a script through `--tune`: it watches some steps, searches, and times the steps again.

The phases are generators, and each `yield` lets one of the script's steps pass.
"""

import json
import random
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from statistics import fmean, median

import msgspec
import numpy
import torch

from profiler import units
from profiler.errors import summarise
from profiler.jobs.loops import markers
from profiler.jobs.loops.model_calls import ModuleCalls
from profiler.jobs.loops.ranks import Ranks
from profiler.jobs.loops.raw import RawRecording, save_tuning
from profiler.jobs.loops.step_clock import Mark, StepClock
from profiler.jobs.loops.step_log import Entry, StepLog, Use
from profiler.jobs.loops.tracing import Tracer
from profiler.jobs.loops.tuning.agreement import Agreement
from profiler.jobs.loops.tuning.modules import ModuleSet
from profiler.jobs.loops.tuning.targets import CallLog, ScriptCall, Targets
from profiler.measure.environment import synchronise
from profiler.runs.tuning import ScriptTuning
from profiler.tuning.plan_files import read_plan, to_json
from profiler.tuning.runtime.runner import FIRST_CALLS
from profiler.tuning.search.timing import MIN_GAIN

_ANSWER_S, _MAX_ANSWER_S = 20, 120  # The script pauses this long for the answer, and then goes on.
# Enough steps are watched to see sizes vary, unless they are slow.
_MIN_WATCHED_STEPS, _WATCHED_STEPS, _WATCHING_S = 2, 12, 3
_RANKS_LEAD = 4  # A rank's host may be this many steps ahead of another's.
_REQUESTS_UNDER_WAY = 32  # So many of a server's steps may have begun before the watch does.
_MEETING_S, _MEETING_STEPS, _MAX_SEARCH_S = 10, 5, 4 * 3600
_TIMING_S, _MAX_TIMING_S, _MAX_SETTLING_STEPS = 1.5, 15, 30
_MIN_TIMED_STEPS, _TIMED_STEPS, _MAX_TIMED_STEPS = 3, 16, 1000
_WAITING_SHARE = 0.2
# A loader's lead is the number of batches that it prefetches. If it is a quarter slower than the
# steps, it has none left after this many times that number of steps.
_LEADS_TO_PASS = 5
_NONE, _KEEP = b"none", b"keep"

Phase = Iterator[None]


class GoesOn(Exception):
    """The script goes on as written. The message says why."""


class Tuner:
    """Call `end_step` after each step until `done` is true, and `finish` in any case.

    If `raw.per_call` is set, also call `begin_step` on each step's own thread.
    """

    def __init__(
        self,
        scratch: Path,
        raw: RawRecording,
        clock: StepClock,
        calls: ModuleCalls,
        tracer: Tracer,
        ranks: Ranks,
    ) -> None:
        self._scratch, self.raw, self._clock, self._calls = scratch, raw, clock, calls
        self._tracer, self._team = tracer, Agreement(ranks)
        self._device, self._thread = torch.device(raw.environment.device), threading.local()
        self._record, self._modules = ScriptTuning(), ModuleSet(self._show)
        self._number, self._log = raw.steps_seen - 1, StepLog()
        self._start: Mark | None = None
        self._use: Use | None = None  # Steps are logged only while this is set.
        self._phases, self.done = self._all_phases(), False

    def begin_step(self) -> None:
        """Notes that a step begins on this thread, unless one has begun there already."""
        if self._use and not getattr(self._thread, "start", None):
            self._thread.start = self._clock.mark(self._device)

    def end_step(self) -> None:
        """Notes that a step has ended, and does whatever is due before the next."""
        self._number += 1
        start = vars(self._thread).pop("start", None if self.raw.per_call else self._start)
        self._start = None
        if self._use and not self._tracer.is_theirs_on:
            self._start = self._clock.mark(self._device)
            if start:
                self._log.entries.append(Entry(self._number, self._use, start, self._start))
        try:
            next(self._phases)
        except (StopIteration, GoesOn) as end:
            self.finish(str(end))
        except Exception as error:
            self.finish(f"tuning failed: {summarise(error)}")

    def finish(self, why: str = "") -> None:
        """Saves what there is, and takes the plan away unless it was found to be faster."""
        if self.done:
            return
        self.done, record = True, self._record
        self._phases.close()
        if record.outcome == "pending" and len(self._log.times(Use.TIMING)) >= _MIN_TIMED_STEPS:
            why = self._judge()
        if record.outcome == "pending":
            stage = "timed with the plan" if self._modules.plan else "tuned"
            record.outcome, record.reason = (
                "as written",
                why or f"it ended before it could be {stage}",
            )
            self._modules.undo()
        if self._team.leads:
            for topic in ("start", "plan", "verdict"):
                self._team.settle(topic, _KEEP if record.outcome == "faster" else _NONE)
        for topic in ("paused", "prepared"):
            self._team.call_off(topic)
        if self._team.leads:
            self._save()

    def _all_phases(self) -> Generator[None, None, None]:
        request, last_step = yield from self._wait_for_start()
        calls = yield from self._watch_until(last_step)
        synchronise(self._device)  # This waits for the collectives that this rank has begun.
        step_s = (self.raw.usual.live.mean_step_us or 0) / 1e6
        if not self._team.meet("paused", _MEETING_S + _MEETING_STEPS * step_s):
            raise GoesOn("its ranks did not all come to a pause, so a collective could time out")
        self._find_plan(calls, request)
        del calls
        if not self._team.meet("prepared", _MAX_SEARCH_S):
            raise GoesOn("another rank could not apply the plan")
        self._modules.apply()
        if self._team.leads:
            self._show("Timing the script's steps with the plan")
            yield from self._time()
            raise GoesOn(self._judge())
        while not (verdict := self._team.settled("verdict")) and self._team.is_whole:
            yield
        self._record.outcome = "faster" if verdict == _KEEP else "pending"

    def _wait_for_start(self) -> Generator[None, None, tuple[markers.TuneRequest, int]]:
        """Returns what the command asks for, and the number of the step after which to search."""
        file, began = self._scratch / markers.TUNE, time.monotonic()
        while self._team.leads and not (file.exists() and not self._tracer.is_theirs_on):
            if (waited_s := time.monotonic() - began) > _MAX_ANSWER_S:
                raise GoesOn("its own profiler stayed on" if file.exists() else "no answer came")
            if waited_s > _ANSWER_S or self._team.has_others or file.exists():
                yield
            else:
                time.sleep(0.02)
        request = markers.TuneRequest()
        if self._team.leads:
            request = msgspec.json.decode(file.read_bytes(), type=markers.TuneRequest)
            if request.key != self.raw.key:
                raise GoesOn("another process is the one to tune")
            fitting = int(1e6 * _WATCHING_S / (self.raw.usual.live.mean_step_us or inf))
            steps = min(max(fitting, _MIN_WATCHED_STEPS), _WATCHED_STEPS)
            steps += (self.raw.period or 0) + _RANKS_LEAD * self._team.has_others
            steps += _REQUESTS_UNDER_WAY * self.raw.per_call
            self._team.settle("start", b"%d" % (self._number + steps))
        while not (start := self._team.settled("start")):
            if time.monotonic() - began > 2 * _MAX_ANSWER_S or not self._team.is_whole:
                self._team.settle("start", _NONE)
            yield
        if not start.isdigit():
            raise GoesOn("its ranks did not start together")
        return request, int(start)

    def _watch_until(self, last_step: int) -> Generator[None, None, list[ScriptCall]]:
        log = CallLog()
        targets = Targets(self._calls, log.add)
        try:
            yield
            while self._number < last_step:
                yield
        finally:
            targets.close()
        if targets.failure:
            raise GoesOn(targets.failure)
        return log.main_calls()

    def _find_plan(self, calls: list[ScriptCall], request: markers.TuneRequest) -> None:
        began, modules = time.monotonic(), self._modules
        if self._tracer.is_theirs_on:
            raise GoesOn("its own profiler was on, and would have recorded the search")
        _wait_for_other_threads_draws()
        if not self._team.leads:
            if (text := self._team.wait_for("plan", _MAX_SEARCH_S, _NONE)) == _NONE:
                raise GoesOn("rank 0 found no plan")
            if not modules.follow(calls, read_plan(json.loads(text))):
                raise GoesOn("this rank could not apply the plan")
            return
        modules.search(calls, self._device, request.budget_s)
        self._record.seconds = time.monotonic() - began
        if not modules.plan:
            raise GoesOn(modules.why_no_plan)
        self._save()
        self._team.settle("plan", to_json(modules.plan))

    def _time(self) -> Phase:
        """Lets the plan settle and the workers' lead be used up, and then times whole cycles.

        A loader that is too slow for the plan shows only once it has run out of what it loaded
        during the search. A wait for data does not prove that, since fetching a batch takes time
        too.
        """
        period, self._use = self.raw.period or 1, Use.SETTLING
        lead, entries = self._clock.loading.batches_ahead, self._log.entries
        least = max(FIRST_CALLS + 1, _LEADS_TO_PASS * lead, period + 1)
        while len(entries) < least or (
            entries[-1].on_host.compiled and len(entries) < least + _MAX_SETTLING_STEPS
        ):
            yield
        self._use, first, began = Use.TIMING, len(entries), time.monotonic()
        cycle = self.raw.period or self._clock.loading.workers or 1
        while True:
            yield
            steps, seconds = len(entries) - first, time.monotonic() - began
            is_enough = steps >= _MAX_TIMED_STEPS or (steps >= _TIMED_STEPS and seconds > _TIMING_S)
            is_late = steps >= _MIN_TIMED_STEPS and seconds > _MAX_TIMING_S
            if (is_enough or is_late) and steps % cycle == 0:
                return

    def _judge(self) -> str:
        """Compares the steps before and after. Returns why the plan goes, unless it stays."""
        if failure := self._modules.failure():
            return failure
        record, raw = self._record, self.raw
        timed = [*self._log.true_times(Use.TIMING).values()]
        seconds = [step.seconds for step in timed]
        before_us, after_us = raw.usual.live.step_us, 1e6 * median(seconds)
        record.step_us, record.samples = after_us, len(timed)
        if raw.period and raw.costly and len(timed) >= raw.period:
            usual_us, costly_us = raw.usual.live.mean_step_us or 0, raw.costly.live.step_us or 0
            before_us = usual_us + (costly_us - usual_us) / raw.period
            after_us = 1e6 * fmean(seconds[: len(timed) // raw.period * raw.period])
            record.is_mean = True
        record.before_us, record.after_us = before_us, after_us
        if (wait_s := fmean(it.data_wait_s for it in timed)) > _WAITING_SHARE * fmean(seconds):
            record.data_wait_us = 1e6 * wait_s
        if before_us and before_us > MIN_GAIN * after_us:
            record.outcome = "faster"
            return ""
        if not before_us:
            return "no step had been timed without the plan"
        why = "its step did not get faster"
        if record.data_wait_us:
            wait = units.duration(record.data_wait_us)
            why += f": with the plan, it waits {wait} for its DataLoader"
        return why

    def _save(self) -> None:
        self._record.modules, plan = self._modules.rows(), self._modules.plan
        save_tuning(self._scratch, self.raw.key, self._record, to_json(plan) if plan else None)

    def _show(self, text: str) -> None:
        with suppress(OSError):
            (self._scratch / markers.PROGRESS).write_text(text, "utf-8", "replace")


def _wait_for_other_threads_draws() -> None:
    """A search seeds the random generators, so a thread that loads ahead must be at rest first."""

    def states() -> tuple[object, ...]:
        return random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    for _ in range(20 if threading.active_count() > 1 else 0):
        time.sleep(0.25)
        if before == (before := states()):
            return
