"""Runs a user's script under `python`, with fuseprof's watcher inside each of its processes."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from profiler.explain.findings import Finding
from profiler.jobs.loops import markers
from profiler.jobs.loops.processes import is_alive
from profiler.jobs.loops.raw import RawRecording, load_raws, load_tuning
from profiler.jobs.loops.stopping import stop_when_quiet
from profiler.jobs.loops.written_files import written_files
from profiler.runs.folder import write_whole
from profiler.runs.tuning import ScriptTuning

_POLL_S, _RESERVE_BYTES = 0.05, 1 << 18
# Once one process has been measured, the others have this long: those that have taken a step, and
# those that have only made an optimiser.
_STRAGGLERS_S, _FIRST_STEP_S = 60, 5
_EXITING_S = 10
_STOPPING_S, _STOPPING_STEPS = 15, 4
_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


class Options(NamedTuple):
    """What `run` asks of the watchers. If `quiet`, the script's output goes to standard error."""

    steps: int | None
    stop: bool
    tune: bool
    plan: bytes
    quiet: bool


class Script(ExitStack):
    """Creating it starts the command. Whatever happens here, closing it waits for that to end."""

    def __init__(self, command: Sequence[str], scratch: Path, options: Options) -> None:
        super().__init__()
        steps, stop, self._tunes, plan, quiet = options
        self._scratch, self._stop, self._killed = scratch, stop, False
        for name in (markers.JOURNAL, markers.WATCHING, *[markers.TUNING] * self._tunes):
            (scratch / name).touch()
        if plan:
            (scratch / markers.PLAN).write_bytes(plan)
        with suppress(OSError):
            (scratch / markers.RESERVE).write_bytes(bytes(_RESERVE_BYTES))
        self._started_ns = (scratch / markers.WATCHING).stat().st_mtime_ns
        here = Path(__file__).parent
        settings = "\n".join(map(str, [here.parents[1], scratch, steps or 0, int(stop)]))
        path = os.pathsep.join(filter(None, [str(here / "startup"), os.environ.get("PYTHONPATH")]))
        self._child = subprocess.Popen(
            command,
            env=os.environ | {"FUSEPROF_RUN": settings, "PYTHONPATH": path},
            stdout=2 if quiet else None,
            close_fds=False,
        )
        for number in _PASSED_ON:
            self.callback(signal.signal, number, signal.signal(number, self._pass_on))
        self.callback(self._child.wait)
        self.callback((scratch / markers.STOP).unlink, missing_ok=True)

    @property
    def status(self) -> int | None:
        """The exit status as a shell gives it, or None while it runs. It is 0 if we stopped it."""
        status = self._child.poll()
        return 0 if self._killed else 128 - status if status and status < 0 else status

    def wait_until_measured(self) -> None:
        """Returns once the processes that take steps have been measured, or the script ends."""
        first_done_s = None
        while self.status is None:
            time.sleep(_POLL_S)
            if not (done := self._done_keys()):
                continue
            raws, trainers = self._own_raws(), self._live_trainers()
            # A helper's few steps, or its inference beside a process that trains, are no answer.
            answers = [
                raw
                for raw in raws
                if raw.key in done
                and (raw.usual.recorded or raw.warnings)
                and not (trainers and raw.is_inference and raw.key not in trainers)
            ]
            if not answers:
                continue
            first_done_s = first_done_s or time.monotonic()
            waited_s = time.monotonic() - first_done_s
            priority = max(raw.priority for raw in answers)
            behind = [it.pid for it in raws if it.key not in done and it.priority >= priority]
            starting = {*trainers.values()} - {self._child.pid, *(raw.pid for raw in raws)}
            stragglers = any(map(is_alive, behind)) and waited_s < _STRAGGLERS_S
            # A script that is ending gets to finish its output, and to give its status.
            ending = all(raw.is_exiting for raw in answers) and waited_s < _EXITING_S
            if not (stragglers or ending or (starting and waited_s < _FIRST_STEP_S)):
                break
        if not self._tunes:
            self._release()

    def tune(self, request: markers.TuneRequest, show: Callable[[str], None]) -> None:
        """Returns once the measured processes have done their parts in --tune, or have ended."""
        file, progress = self._scratch / markers.TUNE, self._scratch / markers.PROGRESS
        with suppress(OSError):  # Without the file, the script soon goes on as written.
            write_whole(file, msgspec.json.encode(request), file.with_suffix(".partial"))
        done = self._done_keys()
        pids = {raw.key: raw.pid for raw in self._own_raws() if raw.key in done}
        while self.status is None and any(
            is_alive(pid) and not (self._scratch / f"{key}{markers.TUNED}").exists()
            for key, pid in pids.items()
        ):
            time.sleep(_POLL_S)
            if progress.exists() and (text := progress.read_text("utf-8", "replace")):
                show(text)

    def tuning_of(self, key: str) -> tuple[ScriptTuning, bytes | None]:
        """Returns what a process has to say about --tune or --plan, and the plan that it found."""
        return load_tuning(self._scratch, key) or (ScriptTuning(), None)

    def end_tuning(self) -> None:
        """Tells any process that still waits to search that it need not."""
        if self._tunes:
            self.tune(markers.TuneRequest(), lambda _: None)
            self._release()

    def _release(self) -> None:
        """Lets the processes go on by themselves, or under --stop has them halt."""
        if self._stop and self.status is None:
            (self._scratch / markers.STOP).touch()
        (self._scratch / markers.WATCHING).unlink()

    def _own_raws(self) -> list[RawRecording]:
        return [raw for raw in load_raws(self._scratch) if raw.scratch_name == self._scratch.name]

    def _done_keys(self) -> set[str]:
        return {file.stem for file in self._scratch.glob(f"*{markers.DONE}")}

    def _live_trainers(self) -> dict[str, int]:
        """Returns the ids of the processes that have made an optimiser, by their keys."""
        texts = {file.stem: file.read_text() for file in self._scratch.glob(f"*{markers.TRAINS}")}
        return {key: int(text) for key, text in texts.items() if text and is_alive(int(text))}

    def free_space(self) -> None:
        """Deletes the traces in the scratch folder, since the script may run on for days."""
        for file in self._scratch.glob("*-*.json"):
            file.unlink(missing_ok=True)

    def faults(self) -> list[str]:
        """Says how the watchers themselves have failed."""
        files = self._scratch.glob(f"*{markers.FAULT}")
        return sorted(
            {file.read_text(errors="replace") or "no room for its files" for file in files}
        )

    def out_of_memory(self) -> Finding | None:
        """Waits for the script to end. If memory ran out, it returns the explanation."""
        self._child.wait()
        for file in self._scratch.glob(f"*{markers.OUT_OF_MEMORY}") if self.status else ():
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode(file.read_bytes(), type=Finding)
        return None

    def stop(self) -> str | None:
        """Kills the script when that is safe. Otherwise it says why not, and the script runs on."""
        done = self._done_keys()
        raws = [raw for raw in self._own_raws() if raw.key in done]
        step_s = max(
            (raw.usual.timing.median_us / 1e6 for raw in raws if raw.usual.timing), default=0
        )
        patience_s = _STOPPING_S + _STOPPING_STEPS * step_s
        pids = [raw.pid for raw in raws]
        try:
            obstacle = stop_when_quiet(self._child.pid, self._scratch, pids, patience_s)
        finally:
            (self._scratch / markers.STOP).unlink(missing_ok=True)
        self._killed = obstacle is None
        return obstacle

    def written_files(self, ours: Path | None) -> list[str]:
        """Lists the files that have been written since the script began, except in `ours`."""
        return written_files(self._scratch, self._started_ns, ours)

    def _pass_on(self, number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the script too, and a second one could cut its clean-up short.
        if number != signal.SIGINT or not _in_foreground():
            self._child.send_signal(number)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
