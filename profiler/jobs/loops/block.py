"""Records a block of the caller's program from its very start, since it may have few steps."""

import sys
import threading
import time
from contextlib import ExitStack
from itertools import pairwise
from math import inf
from pathlib import Path

import torch

from profiler.errors import InputError
from profiler.jobs.loops.listeners import announce
from profiler.jobs.loops.live_facts import live_facts
from profiler.jobs.loops.raw import Steps, Timing, save_raw
from profiler.jobs.loops.recorder import new_raw
from profiler.jobs.loops.step_clock import Mark, StepClock, device_in_use, is_capturing, step_time
from profiler.jobs.loops.step_sources import Source, StepSources
from profiler.jobs.loops.tracing import Tracer
from profiler.measure.collectors.trace import tracing_slows_process

MAX_RECORDED_STEPS = 20  # The steps after these are timed with no profiler.
_MAX_TIMED_STEPS = 1000
_TRAILING_SHARE = 0.1
_KEY = "block"


class BlockRecorder:
    """Creating it starts the recording, and `finish` ends it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._steps, self._lock = scratch, Steps(), threading.Lock()
        self._marks: list[Mark] = []
        self._source: Source | None = None
        self._device = device_in_use()
        # The block may be the first to use a GPU.
        if self._device.type == "cpu" and torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
        announce("record")
        with ExitStack() as stack:
            self._tracer = stack.enter_context(Tracer(scratch, _KEY))
            if not self._tracer.is_free:
                raise InputError("A profiler is already recording. Stop it first.")
            recording = self._tracer.open(self._device, self._steps, inf)
            self._recording, self._clock = recording, stack.enter_context(StepClock())
            sources = stack.enter_context(StepSources(self._on_step))
            if "torch._dynamo" in sys.modules:  # Any optimiser loads it, and watching needs it.
                sources.watch_backward()
            recording.start()
            self._watching = stack.pop_all()

    def _on_step(self, source: Source) -> None:
        if is_capturing():
            return
        with self._lock:
            recording = self._recording
            if source != self._source:  # What ended the earlier steps is overridden.
                self._source, self._marks = source, []
                recording.forget_steps()
            if not recording.stopped.is_set() and len(recording.steps) < MAX_RECORDED_STEPS:
                is_last = len(recording.steps) + 1 == MAX_RECORDED_STEPS
                recording.end_step(len(recording.steps) + 1, is_last)
                if is_last:
                    self._tracer.abandon()
            elif not recording.stopped.is_set() or self._tracer.is_theirs_on:
                self._tracer.tidy()
                self._marks = []
            elif len(self._marks) <= _MAX_TIMED_STEPS + self._clock.loading.batches_ahead:
                self._marks.append(self._clock.mark(self._device))

    def finish(self) -> None:
        """Saves what was recorded."""
        recording, loading = self._recording, self._clock.loading
        with self._watching:
            if not recording.stopped.is_set():
                self._end_last_step()
            self._tracer.abandon()
        timed = [step_time(*marks) for marks in pairwise(self._marks[loading.batches_ahead :])]
        if tracing_slows_process(self._device):
            timed = []
        step_is = self._source.sentence if self._source else "A step ends with the block."
        raw = new_raw(_KEY, step_is, device_in_use())
        raw.usual, raw.warnings = self._steps, [recording.failure] if recording.failure else []
        raw.usual.timing = Timing.of([1e6 * step.seconds for step in timed])
        raw.usual.live = live_facts(timed, timed, loading)
        if not (raw.usual.timing or raw.usual.recorded):
            cause = "The block started a profiler of its own, and torch allows only one."
            raise InputError(recording.failure or f"{cause} Leave one of them out.")
        save_raw(self._scratch, raw)

    def _end_last_step(self) -> None:
        """The last step includes what the GPU has left to do, unless other code followed it."""
        recording = self._recording
        if not recording.steps:
            recording.end_step(1, is_last=True)
            return
        last = recording.steps[-1]
        if time.time_ns() - last.end_ns < _TRAILING_SHARE * (last.end_ns - last.start_ns):
            recording.forget_steps(last.number)
            recording.end_step(last.number, is_last=True)
