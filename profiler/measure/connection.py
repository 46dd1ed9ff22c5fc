"""The manager's handle on one worker process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from profiler.measure.messages import Reply, Request
from profiler.runs.records import Job

# Not multiprocessing, whose `spawn` runs the caller's main module again.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from profiler.worker.loop import main; main()"
_ENVIRONMENT = {
    "KINETO_LOG_LEVEL": "6",  # no log lines
    # Whether glibc returns a freed tensor to the system, to be faulted in again on the next call,
    # depends on what the process did before. That moved CPU medians of the same work by 60%.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 31),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}


class WorkerDied(Exception):
    pass


class Connection:
    def __init__(self, log: Path) -> None:
        self.expired: str | None = None  # how it missed a deadline
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=_ENVIRONMENT | dict(os.environ),
                start_new_session=True,  # Ctrl-C is the manager's to handle
            )

    def send(self, message: Job | Request) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` reports it
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
            self._process.stdin.flush()

    def receive(self) -> Reply:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            code = self._process.wait()
            raise WorkerDied(self.expired or _describe_exit(code))
        reply: Reply = msgspec.json.decode(line, type=Reply)
        return reply

    @contextmanager
    def deadline(self, seconds: float, reason: str) -> Iterator[None]:
        def expire() -> None:
            self.expired = reason
            self.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def kill(self) -> None:
        """Kill the worker and whatever it started, such as Inductor's compilers."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass  # leaving the block closes the pipes


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the worker was killed, by someone or for running out of memory"
    if code < 0:
        return f"the worker crashed ({signal.strsignal(-code)})"
    return f"the worker exited with status {code}"
