"""Reads one large, unpacked file on several cores.

The file is cut where one event seems to end and the next to begin, and each part is read as a
list of its own. A wrong cut leaves the part before it unclosed. Then, as on any error, the answer
is None, and the caller reads the file from start to end.
"""

from collections.abc import Iterator
from concurrent import futures
from itertools import pairwise
from pathlib import Path

from profiler.errors import InputError
from profiler.files import is_gzip, text_encoding
from profiler.trace.collector import Collector
from profiler.trace.framing import last_boundary
from profiler.trace.process_pool import process_pool
from profiler.trace.source import CHUNK_BYTES, DEFAULT_MAX_BYTES

_MIN_SHARD_BYTES = 16 * 10**6
# This process reads that much more than the others, which must also pack their results.
_HEAD_START = 0.25


def read_shards(path: Path, max_bytes: int | None, processes: int) -> Collector | None:
    """Reads the file in parts. Returns None if it has to be read from start to end instead."""
    try:
        cuts = _cuts(path, max_bytes or DEFAULT_MAX_BYTES, processes)
        if not cuts:
            return None
        first, *rest = pairwise([0, *cuts, None])
        with process_pool(len(rest)) as pool:
            pending = [pool.submit(_read_packed, path, *span) for span in rest]
            found = _read(path, *first)
            while pending:
                found.extend(pending.pop(0).result())
    except (InputError, OSError, futures.BrokenExecutor):
        return None
    return found


def _cuts(path: Path, limit: int, processes: int) -> list[int]:
    size = path.stat().st_size
    shards = min(processes, size // _MIN_SHARD_BYTES)
    if shards < 2 or size > limit:
        return []
    cuts = []
    with path.open("rb") as file:
        head = file.read(4)
        if is_gzip(head) or text_encoding(head) != "utf-8":  # Only plain UTF-8 can be cut anywhere.
            return []
        for shard in range(1, shards):
            start = file.seek(int(size * (shard + _HEAD_START) / (shards + _HEAD_START)))
            if end := last_boundary(file.read(CHUNK_BYTES)):
                cuts.append(start + end)
    return cuts


def _read_packed(path: Path, start: int | None, end: int | None) -> bytes:
    return _read(path, start, end).pack()


def _read(path: Path, start: int | None, end: int | None) -> Collector:
    found = Collector().read(_chunks(path, start or 0, end))
    if end and (found.truncated or found.tail):
        raise InputError("the cut is not between two events")
    return found


def _chunks(path: Path, start: int, end: int | None) -> Iterator[bytes]:
    yield b"[" if start else b""
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(min(CHUNK_BYTES, end - file.tell()) if end else CHUNK_BYTES):
            yield chunk
    yield b"]" if end else b""
