"""Copies what a worker prints into the run's log, which cannot grow without limit."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

# The log keeps this many bytes from the start of a run, and this many from its end.
_HEAD_BYTES, _TAIL_BYTES = 1 << 20, 1 << 16
_GAP = b"\n[The middle of this log is left out.]\n"


class WorkerLog:
    """Reads a worker's output on a thread of its own. A full disk only loses the output."""

    def __init__(self, output: IO[bytes], file: Path) -> None:
        self._output, self._file, self._tail = output, file, b""
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> str:
        """Waits for the output of a worker that has ended, and returns its last line."""
        self._thread.join(timeout=1)  # A process that the worker detached may hold the pipe open.
        return self._tail.decode(errors="replace").strip().rpartition("\n")[2]

    def _copy(self) -> None:
        overflow = 0
        with self._output:
            while chunk := os.read(self._output.fileno(), _TAIL_BYTES):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
                if overflow or not self._append(chunk):
                    overflow += len(chunk)
        if overflow:
            with suppress(OSError), self._file.open("r+b") as log:
                log.seek(min(_HEAD_BYTES, log.seek(0, os.SEEK_END)))
                log.write(_GAP + self._tail[-overflow:])
                log.truncate()

    def _append(self, chunk: bytes) -> bool:
        with suppress(OSError), self._file.open("ab") as log:
            return log.tell() + len(chunk) <= _HEAD_BYTES and bool(log.write(chunk))
        return False
