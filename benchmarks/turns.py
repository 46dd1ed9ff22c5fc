"""Lets processes share a card and a host, by pausing all the others while one takes a time.

A lock around the timings would not do: the others' checks and autotuning would still use the card.
Each process must lead its own process group, so that its compilers are paused with it.
"""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

import torch

_QUIET_S, _QUIET_PROBES, _MAX_WAIT_S = 3e-4, 5, 10


class Turns:
    """One process's part in a group that meets in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_turn = folder, False
        self._probe = torch.zeros(1, device="cuda")
        self._paused = folder / f"{os.getpid()}.paused"  # Each line is a pause, in seconds.
        self._paused.touch()

    def now(self) -> float:
        """Returns a time in seconds, which stands still while this process is paused."""
        return monotonic() - sum(map(float, self._paused.read_text().split()))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Has the card and the host to itself. Turns may nest."""
        if self._has_turn:
            yield
            return
        with (self._folder / "turn.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            others = [it for it in self._folder.glob("*.paused") if it != self._paused]
            start, self._has_turn = monotonic(), True
            _signal_all(others, signal.SIGSTOP)
            cores = os.sched_getaffinity(0)
            try:
                _move_threads(os.sched_getaffinity(os.getppid()))
                self._wait_for_a_quiet_card()
                yield
            finally:
                _move_threads(cores)
                for file in others:
                    with suppress(FileNotFoundError), file.open("r+") as pauses:
                        pauses.seek(0, os.SEEK_END)
                        pauses.write(f"{monotonic() - start}\n")
                _signal_all(others, signal.SIGCONT)
                self._has_turn = False

    def _wait_for_a_quiet_card(self) -> None:
        """The others' kernels may still be queued. Beside those, a tiny one has to wait."""
        quiet, end = 0, monotonic() + _MAX_WAIT_S
        while quiet < _QUIET_PROBES and (start := monotonic()) < end:
            self._probe.add_(1).item()
            quiet = quiet + 1 if monotonic() - start < _QUIET_S else 0


def _move_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _signal_all(files: list[Path], number: signal.Signals) -> None:
    """Signals the process groups that these files are named after."""
    for file in files:
        with suppress(ProcessLookupError):
            os.killpg(int(file.stem), number)


def leave(folder: Path, pid: int, has_failed: bool) -> None:
    """Takes an ended process out of its group. One that failed may have died in its turn."""
    (folder / f"{pid}.paused").unlink(missing_ok=True)
    if has_failed:
        with (folder / "turn.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _signal_all([*folder.glob("*.paused")], signal.SIGCONT)
