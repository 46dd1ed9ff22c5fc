"""What runs inside each process of the user's script, once that has imported torch."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import msgspec
import torch

from profiler.errors import summarise
from profiler.jobs.loops import markers
from profiler.jobs.loops.halting import Halter
from profiler.jobs.loops.own_imports import OwnImports
from profiler.jobs.loops.patching import wrapped
from profiler.jobs.loops.ranks import Ranks
from profiler.jobs.loops.raw import save_tuning
from profiler.jobs.loops.recorder import Recorder, new_raw
from profiler.jobs.loops.step_clock import StepClock, device_in_use, is_capturing
from profiler.jobs.loops.step_sources import ScriptStepSources, Source
from profiler.jobs.loops.tracing import Tracer
from profiler.jobs.memory.failure import explain_out_of_memory
from profiler.runs.tuning import ScriptTuning, TunedModule
from profiler.torch_compat import checkpoint_writer, in_backward_pass

if TYPE_CHECKING:  # The tuner is imported only when it is needed, since that takes seconds.
    from profiler.jobs.loops.tuning.tuner import Tuner

_THREADS_FOR_A_SERVER = 3  # Steps that have changed their thread this often are measured alone.
_GATHERING_S, _GATHERING_AT_EXIT_S = 60, 10
_PER_CALL = (
    "Steps come on several threads, so each is measured alone, from the call of the model on its "
    "own thread."
)


class ScriptWatcher:
    """Records the process's steps, and then leaves. A fault of its own never reaches the script."""

    def __init__(self, scratch: Path, steps: int | None, stop: bool) -> None:
        self._scratch, self._steps, self._stop = scratch, steps, stop
        self._watching = ExitStack()
        self._clock = self._watching.enter_context(StepClock())
        self._sources = self._watching.enter_context(
            ScriptStepSources(self._on_step, self._on_call, self._on_training)
        )
        if stop:
            self._watching.enter_context(wrapped(checkpoint_writer(), "__init__", _announce_save))
        self._left, self._imports = False, OwnImports()
        self._follower: Any = None
        self._begin()
        if (scratch / markers.PLAN).exists():
            self._plan = (scratch / markers.PLAN).read_bytes()
            self._sources.calls.add_before(self._follow_plan)
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

    def _begin(self) -> None:
        self._key, self._lock = uuid4().hex, threading.RLock()
        self._is_busy = False  # A signal's handler can take a step in the middle of our work.
        self._recorder: Recorder | None = None
        self._ranks: Ranks | None = None
        self._halter: Halter | None = None
        self._tuner: Tuner | None = None
        self._gathering: threading.Thread | None = None
        self._gather_until_s = 0.0
        self._kind: tuple[Source, int] | None = None  # This has what ends a step, and its thread.
        self._threads = 0
        self._tracer = Tracer(self._scratch, self._key, self._ask_for_tidy)

    def _after_fork(self) -> None:
        """A forked child is a process of its own, whose steps may be the ones to measure."""
        if not self._left:
            self._tracer.forget_after_fork()
            self._tracer.close()
            self._begin()

    @contextmanager
    def _guarded(self) -> Iterator[bool]:
        """Gives whether the caller may go on, and turns its errors into a fault for the command."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield not (was_busy or self._left)
            except Exception as error:
                with suppress(OSError):
                    cause = error.strerror if isinstance(error, OSError) else None
                    self._marker(markers.FAULT).write_text(cause or summarise(error), "utf-8")
                with suppress(Exception):
                    self._marker(markers.DONE).touch()
                with suppress(Exception):
                    self._leave()
            finally:
                self._is_busy = was_busy

    def _marker(self, suffix: str) -> Path:
        return self._scratch / f"{self._key}{suffix}"

    def _on_training(self) -> None:
        with suppress(OSError):
            self._marker(markers.TRAINS).write_text(str(os.getpid()))

    def _on_call(self) -> None:
        """Other threads also wait here while one of them searches."""
        if (stepping := self._tuner or self._recorder) and stepping.raw.per_call:
            with self._guarded() as free:
                if free and not (stepping.done or self._is_capturing() or in_backward_pass()):
                    stepping.begin_step()

    def _follow_plan(self, module: torch.nn.Module, args: Any, keywords: Any) -> bool:
        """Hands the first call of a module, and so all later ones, to the code for --plan."""

        def report(modules: list[TunedModule]) -> None:
            with suppress(OSError):
                save_tuning(self._scratch, self._key, ScriptTuning(modules=modules), None)

        with self._guarded():
            if self._plan and not torch.utils.data.get_worker_info():
                text, self._plan = self._plan, b""
                self._sources.calls.remove_before(self._follow_plan)
                applying = self._imports.load("profiler.jobs.loops.tuning.applying")
                self._follower = applying.PlanFollower(text, self._sources.calls, report)
        return bool(self._follower and self._follower.targets.before(module, args, keywords))

    def _on_step(self, source: Source) -> None:
        with self._guarded() as free:
            if not free or self._is_capturing():
                return
            self._tracer.tidy()
            if self._halter:
                self._halt_if_asked(self._halter)
            elif self._tuner:
                self._tune(self._tuner)
            elif self._recorder or self._is_wanted():
                recorder = self._recorder_for(source)
                recorder.end_step()
                if recorder.done:
                    self._hand_over()
                    self._start_tuning(recorder)
            else:
                self._leave()

    def _is_capturing(self) -> bool:
        """Under the script's own profiler we leave the GPU alone, and even asking would show."""
        return not self._tracer.is_theirs_on and is_capturing()

    def _is_wanted(self) -> bool:
        """A model inside a DataLoader's worker is part of loading the data."""
        in_worker = torch.utils.data.get_worker_info() is not None
        return not in_worker and (self._scratch / markers.WATCHING).exists()

    def _recorder_for(self, source: Source) -> Recorder:
        """Starts afresh if something else ends the steps now, or another thread."""
        thread = threading.get_native_id()
        self._threads += not self._kind or self._kind[1] not in (0, thread)
        per_call = self._threads >= _THREADS_FOR_A_SERVER
        kind = source, 0 if per_call else thread
        if self._recorder and kind == self._kind:
            return self._recorder
        if not self._ranks:
            self._ranks = Ranks(self._scratch)
            # A forked child of multiprocessing runs these, and no exit handlers.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        self._tracer.abandon()
        if per_call:
            self._sources.watch_calls()
        raw = new_raw(
            self._key, f"{source.sentence} {_PER_CALL * per_call}".strip(), device_in_use()
        )
        raw.rank, raw.priority, raw.per_call = self._ranks.rank, source, per_call
        raw.is_inference = source < Source.OPTIMISER
        share = partial(self._ranks.share, source.name)
        self._recorder = Recorder(self._scratch, raw, self._clock, self._tracer, self._steps, share)
        self._kind = kind
        return self._recorder

    def _hand_over(self) -> None:
        """Tells the command that this process has been measured, once it has its ranks' files."""
        assert self._ranks
        ranks, done = self._ranks, self._marker(markers.DONE)
        self._gather_until_s = time.monotonic() + _GATHERING_S

        def in_time() -> bool:
            return time.monotonic() < self._gather_until_s

        def gather() -> None:
            with suppress(OSError):
                try:
                    ranks.send(self._key)
                    ranks.receive(in_time)
                    if self._stop:  # Halting now would hold up the ranks that are still measured.
                        ranks.wait_for_gathering(in_time)
                finally:
                    done.touch()

        if ranks.rank is None:
            done.touch()
        else:
            self._gathering = threading.Thread(target=gather, name="fuseprof ranks", daemon=True)
            self._gathering.start()

    def _start_tuning(self, recorder: Recorder) -> None:
        if not (self._scratch / markers.TUNING).exists():
            self._halt_or_leave()
            return
        tuner = self._imports.load("profiler.jobs.loops.tuning.tuner").Tuner(
            self._scratch, recorder.raw, self._clock, self._sources.calls, self._tracer, self._ranks
        )
        self._tuner = tuner
        self._tune(tuner)

    def _tune(self, tuner: "Tuner") -> None:
        tuner.end_step()
        if tuner.done:
            self._halt_or_leave()

    def _end_tuning(self) -> None:
        tuner, self._tuner = self._tuner, None
        try:
            if tuner:
                tuner.finish()
        finally:
            with suppress(OSError):
                self._marker(markers.TUNED).touch()

    def _halt_or_leave(self) -> None:
        assert self._ranks
        self._end_tuning()
        if self._stop:
            self._halter = Halter(self._scratch, self._key, self._ranks)
        else:
            self._leave()

    def _halt_if_asked(self, halter: Halter) -> None:
        is_answered = not (self._scratch / markers.WATCHING).exists()
        if (self._scratch / markers.STOP).exists() and halter.halts_left:
            halter.halt()
        elif is_answered:
            self._leave()

    def _leave(self) -> None:
        """Takes everything out of torch, so that the script runs as it would without us."""
        self._left, self._ranks, self._halter, self._recorder = True, None, None, None
        self._watching.close()
        self._tracer.abandon()
        if not self._tracer.is_open:
            self._tracer.close()
        self._end_tuning()

    def _ask_for_tidy(self) -> None:
        self._sources.calls.add(self._tidy)

    def _tidy(self, *_: object) -> None:
        if not is_capturing():
            self._tracer.tidy()
        if not self._tracer.is_open:
            self._sources.calls.remove(self._tidy)

    def _at_exit(self) -> None:
        # A daemon thread may be in the middle of a recording, a step or a halt.
        self._tracer.make_way()
        # Python keeps the error that ended the script, and with it the tensors of that moment.
        with suppress(Exception):
            if finding := explain_out_of_memory(getattr(sys, "last_value", None)):
                self._marker(markers.OUT_OF_MEMORY).write_bytes(msgspec.json.encode(finding))
        if self._lock.acquire(timeout=1):
            self._lock.release()
            with self._guarded():
                if self._recorder and not self._recorder.done:
                    self._recorder.raw.is_exiting = True
                    self._recorder.finish()
                    self._hand_over()
                self._leave()
        if self._gathering:
            self._gather_until_s = time.monotonic() + _GATHERING_AT_EXIT_S
            self._gathering.join(2 * _GATHERING_AT_EXIT_S)


def _announce_save(init: Callable[..., None], writer: object, name: str, *args: Any) -> None:
    """Puts `torch.save` in the journal of written files."""
    sys.audit("open", name, "w", os.O_WRONLY)
    init(writer, name, *args)
