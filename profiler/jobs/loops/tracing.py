"""Records a trace inside a running program, without harm to it or to its own profilers.

Torch's profiler belongs to the thread that starts it. Stopping it on another thread, inside a
backward pass, or after another profiler has taken Kineto over, crashes the process. Recording all
threads is no way out, since that frees memory which the other threads are still writing to.
"""

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
import torch

from profiler.errors import summarise
from profiler.jobs.caller_state import quiet_profiler
from profiler.jobs.loops.line_sampler import LineSampler
from profiler.jobs.loops.listeners import listeners
from profiler.jobs.loops.module_marks import ModuleMarks
from profiler.jobs.loops.patching import wrapped
from profiler.jobs.loops.raw import RecordedStep, Steps, TraceNotes, beside_file
from profiler.jobs.loops.step_clock import device_in_use
from profiler.jobs.memory.watch import MemoryWatch
from profiler.measure.collectors.nvtx import nvtx_ranges
from profiler.measure.collectors.trace import (
    export_whole,
    new_profiler,
    tear_down_at_stop,
    wait_for_cupti_teardown,
)
from profiler.measure.environment import synchronise
from profiler.torch_compat import (
    end_open_ranges,
    in_backward_pass,
    is_profiling,
    profiler_starts,
    start_recording,
    stop_recording_ops,
    without_lazy_inductor_import,
)
from profiler.torch_compat.memory import quiet_allocator
from profiler.trace.events import MemoryFacts

_HANDOVER_S = 2  # The program's profiler waits this long for ours to stop on another thread.


class Tracer(ExitStack):
    """Has at most one recording open, and ends it when the program starts a profiler of its own.

    If a recording has to end and only another thread can end it, `ask_for_tidy` is called. It
    should have that thread call `tidy` soon.
    """

    def __init__(
        self, scratch: Path, key: str, ask_for_tidy: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__()
        self._scratch, self._key, self._ask_for_tidy = scratch, key, ask_for_tidy
        self._recording: Recording | None = None
        self._theirs = weakref.WeakSet[object]()
        self._thread = threading.local()
        self.their_starts = 0  # The program has started a profiler this many times.
        for kind, name in profiler_starts():
            self.enter_context(wrapped(kind, name, self._before_theirs))
            self.enter_context(wrapped(kind, "__exit__", self._after_theirs))
        listeners("record").append(self.make_way)
        self.callback(listeners("record").remove, self.make_way)

    @property
    def is_theirs_on(self) -> bool:
        """Whether a profiler of the program's own is warming up or recording."""
        return bool(self._theirs)

    @property
    def is_open(self) -> bool:
        """Whether a recording of ours is warming up or recording."""
        return self._recording is not None and not self._recording.stopped.is_set()

    @property
    def is_free(self) -> bool:
        """Whether no profiler is in use, so that a recording can be opened."""
        return not (self.is_open or self.is_theirs_on or is_profiling())

    def open(self, device: torch.device, into: Steps, patience_s: float) -> "Recording":
        """Starts the profiler's warm-up on this thread.

        The recording is given up if a step takes longer than `patience_s`.
        """
        file = self._scratch / f"{self._key}-{uuid4().hex[:8]}.json"
        recording = Recording(self, device, file, into, patience_s)
        self._recording, self._thread.ending = recording, _AtThreadsEnd(recording)
        return recording

    def abandon(self) -> None:
        """Ends the open recording now, or as soon as its own thread can."""
        if self._recording and self.is_open:
            self._recording.abandoned = True
            self.tidy()
        if self.is_open:
            self._ask_for_tidy()

    def tidy(self) -> None:
        """Ends a recording that has been given up, if that is safe here."""
        if self._recording and self._recording.abandoned:
            self._recording.stop()

    def forget_after_fork(self) -> None:
        """Drops the recording that a forked child has inherited, which would grow without end."""
        if self._recording and self.is_open:
            self._recording.stopped.set()
            self._recording.marks.close()
            stop_recording_ops()

    def prepared_profiler(
        self, device: torch.device, memory: bool = False
    ) -> torch.profiler.profile:
        """Returns a profiler that is warming up, and that does not count as the program's."""
        self._thread.is_preparing = True
        try:
            with warnings.catch_warnings(action="ignore"), without_lazy_inductor_import():
                profiler = new_profiler(device, profile_memory=memory)
                profiler.prepare_trace()
        finally:
            self._thread.is_preparing = False
        return profiler

    def revive_kineto(self) -> None:
        """Gives Kineto a trace to stop, in place of the one that was displaced."""
        _on_a_new_thread(lambda: start_recording(self.prepared_profiler(torch.device("cpu"))))

    def make_way(self) -> None:
        """Frees Kineto, even if the recording's own thread does not get round to that."""
        self.abandon()
        if (recording := self._recording) and not recording.stopped.wait(_HANDOVER_S):
            recording.displace()

    def _before_theirs(self, start: Callable[..., Any], profiler: object, *args: Any) -> Any:
        if not getattr(self._thread, "is_preparing", False):
            self._theirs.add(profiler)
            self.their_starts += 1
            self.make_way()
        return start(profiler, *args)

    def _after_theirs(
        self, stop: Callable[..., Any], profiler: object, *args: Any, **keywords: Any
    ) -> Any:
        try:
            return stop(profiler, *args, **keywords)
        finally:
            self._theirs.discard(profiler)


class Recording:
    """One run of the profiler. When it stops, its whole steps and its trace are added to `into`."""

    def __init__(
        self, tracer: Tracer, device: torch.device, file: Path, into: Steps, patience_s: float
    ) -> None:
        self._tracer, self._device, self._file, self._into = tracer, device, file, into
        self._patience_ns = patience_s * 1e9
        self._pid, self._thread_id = os.getpid(), threading.get_native_id()
        self._sampler = LineSampler(self._goes_on)
        self._step_start_ns, self._last_step_ns = 0, time.time_ns()
        self.steps: list[RecordedStep] = []
        self.stopped = threading.Event()
        self.abandoned = self._stopping = False
        self._is_displaced, self._stop_lock = False, threading.Lock()
        self.failure: str | None = None  # This says why the trace could not be saved.
        self._environment = ExitStack()
        self._environment.enter_context(quiet_profiler())
        end_open_ranges()
        # What happens to memory between two recordings is unknown, so only the first has it.
        self._memory: MemoryWatch | None = None
        with suppress(Exception):  # The program's objects can be anything, and may change.
            self._memory = None if into.traces else MemoryWatch(device)
        self._profiler = tracer.prepared_profiler(device, memory=not into.traces)
        self.marks = ModuleMarks(self._note_inputs)
        self.end_warm_up_step()
        self._sampler.start()

    @property
    def is_on_this_thread(self) -> bool:
        """Whether the caller is the thread that the recording belongs to."""
        return (os.getpid(), threading.get_native_id()) == (self._pid, self._thread_id)

    def start(self) -> None:
        """Begins the first recorded step. Earlier work is waited for, since it has no ops."""
        self._environment.enter_context(quiet_allocator())
        self.marks.enter_context(nvtx_ranges())
        synchronise(self._device)
        start_recording(self._profiler)
        self.marks.is_recording = True
        self._step_start_ns = self._last_step_ns = time.time_ns()

    def _note_inputs(self, inputs: object) -> None:
        if self._memory:
            with suppress(Exception):
                self._memory.note_inputs(inputs)

    def _memory_facts(self) -> MemoryFacts | None:
        """Without them, memory is read as that of anyone's trace."""
        with suppress(Exception):
            return self._memory.facts(device_in_use(), len(self.steps)) if self._memory else None
        return None

    def end_warm_up_step(self) -> None:
        """Notes that the loop is still going."""
        self._last_step_ns = time.time_ns()

    def end_step(self, number: int, is_last: bool = False) -> None:
        """Notes that a step ends now. The last one includes what the GPU has left to do."""
        if is_last:
            synchronise(self._device)
        start_ns, self._step_start_ns = self._step_start_ns, time.time_ns()
        self._last_step_ns = self._step_start_ns
        self.steps.append(RecordedStep(number, start_ns, self._step_start_ns, self._thread_id))

    def forget_steps(self, first: int = 1) -> None:
        """Takes back the ends of the steps from the `first`th on, which become one open step."""
        if forgotten := self.steps[first - 1 :]:
            self._step_start_ns, self.steps = forgotten[0].start_ns, self.steps[: first - 1]

    def stop(self) -> None:
        """Stops the profiler and saves the trace. Where that is not safe, it does nothing."""
        if self.stopped.is_set() or not self.is_on_this_thread or in_backward_pass():
            return
        with self._stop_lock:
            if self.stopped.is_set() or (self._is_displaced and self._tracer.is_theirs_on):
                return
            self._stopping = True
            try:
                self.marks.close()
                if self._is_displaced:
                    self._tracer.revive_kineto()
                self._stop_profiler(start_first=not self._step_start_ns)
                self._sampler.join()
                if self.steps and not self._is_displaced:
                    self._save()
            except Exception as error:
                self.failure = f"The trace could not be recorded: {summarise(error)}."
            finally:
                del self._profiler
                self.stopped.set()

    def displace(self) -> None:
        """Frees Kineto, from any thread, and loses the trace. `stop` must still clear up later."""
        with self._stop_lock:
            if not (self.stopped.is_set() or self._is_displaced):
                self._is_displaced, self.marks.is_recording = True, False
                _on_a_new_thread(lambda: self._stop_profiler(start_first=True))
                if not self._step_start_ns:  # A warm-up leaves nothing on its own thread.
                    self.marks.close()
                    self.stopped.set()

    def _stop_profiler(self, start_first: bool) -> None:
        """A thread can stop only a profiler that it has started."""
        with self._environment, warnings.catch_warnings(action="ignore"):
            if start_first:
                start_recording(self._profiler)
            end_open_ranges()
            tear_down_at_stop(self._device)
            self._profiler.stop_trace()
            if self._device.type == "cuda":
                wait_for_cupti_teardown(self._device)

    def _save(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                export_whole(self._profiler, self._file)
            beside = TraceNotes(self._thread_id, self._sampler.lines, self._memory_facts())
            beside_file(self._file).write_bytes(msgspec.json.encode(beside))
        except OSError as error:
            for file in (self._file, beside_file(self._file)):
                file.unlink(missing_ok=True)
            self.failure = (
                f"There was no room for the trace among the temporary files ({error.strerror}), "
                "so the steps were only timed. Free some space, or set TMPDIR to another disk."
            )
        else:
            self._into.traces.append(self._file.name)
            self._into.recorded += self.steps

    def _goes_on(self) -> bool:
        """A loop may end while it is recorded, and the trace would then fill the memory."""
        if not self._stopping and time.time_ns() - self._last_step_ns > self._patience_ns:
            self._tracer.abandon()
        return not (self._stopping or self.abandoned or self.stopped.is_set())


class _AtThreadsEnd:
    """Python drops a thread's local values on that thread, as it ends."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __del__(self) -> None:
        with suppress(Exception):
            self._recording.stop()


def _on_a_new_thread(work: Callable[[], None]) -> None:
    helper = threading.Thread(target=work, name="fuseprof helper")
    helper.start()
    helper.join()
