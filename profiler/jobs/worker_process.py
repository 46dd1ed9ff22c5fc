"""Starts one worker process, and exchanges messages with it over pipes."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from profiler.jobs.protocol import CaseRequest, Reply
from profiler.jobs.worker_log import WorkerLog
from profiler.runs.records import Job

# The worker is not started with multiprocessing, whose `spawn` runs the caller's main module again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from profiler.jobs.worker_main import main; main()"
)
WORKER_ENVIRONMENT = {
    "KINETO_LOG_LEVEL": "6",  # This silences the profiler's log.
    # Whether glibc returns a freed tensor to the system, to be faulted in again on the next call,
    # depends on what the process did before. That can move a CPU median by 60%.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 31),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}


class WorkerDied(Exception):
    """The process ended without replying. The message says how."""


def spawn() -> subprocess.Popen[bytes]:
    """Starts the worker's program in a session of its own, so that Ctrl-C reaches only us."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _PROGRAM, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=WORKER_ENVIRONMENT | dict(os.environ),
        start_new_session=True,
    )


class WorkerProcess:
    """A running worker process. Whatever it prints is appended to `log`."""

    def __init__(self, log: Path) -> None:
        self.missed_deadline: str | None = None  # The reason, once it was killed for being late.
        self._process = spawn()
        assert self._process.stderr
        self.log = WorkerLog(self._process.stderr, log)

    def send(self, message: Job | CaseRequest) -> None:
        """Sends a message. If the process has died, the next `receive` reports that."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
            self._process.stdin.flush()

    def receive(self) -> Reply:
        """Waits for the next message. Raises `WorkerDied` if the process ends first."""
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            code = self._process.wait()
            raise WorkerDied(self.missed_deadline or _describe_exit(code))
        reply: Reply = msgspec.json.decode(line, type=Reply)
        return reply

    @contextmanager
    def deadline(self, seconds: float, reason: str) -> Iterator[None]:
        """Kills the process if the block lasts longer than this."""

        def expire() -> None:
            self.missed_deadline = reason
            self.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def kill(self) -> None:
        """Kills the process and whatever it started, such as Inductor's compilers."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.log.finish()

    def close(self) -> None:
        """Kills the process, and closes the pipes to it."""
        self.kill()
        for pipe in filter(None, [self._process.stdin, self._process.stdout]):
            with suppress(BrokenPipeError):
                pipe.close()


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the worker was killed, by someone or for running out of memory"
    if code < 0:
        return f"the worker crashed ({signal.strsignal(-code)})"
    return f"the worker exited with status {code}"
