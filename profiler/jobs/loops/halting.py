"""The script's part in `--stop`: it waits at the end of a step, with its files flushed."""

import gc
import io
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from profiler.files import shown_path
from profiler.jobs.loops import markers
from profiler.jobs.loops.ranks import Ranks

_FIRST_HALT_S, _LONGEST_HALT_S, _POLL_S = 1, 4, 0.03
_MAX_HALTS = 15  # The command gives up long before this, unless it has been killed.
_STILL_S = 0.3  # A file that has not grown for this long is not being written by another thread.
_BUFFERED = (io.BufferedWriter, io.BufferedRandom)


class Halter:
    """Each halt is short, since another rank may need one more step of this one to reach its own.

    They grow longer, so that a long save can end without the script beginning another.
    """

    def __init__(self, scratch: Path, key: str, ranks: Ranks) -> None:
        self._scratch, self._ranks, self._halt_s = scratch, ranks, _FIRST_HALT_S
        self._marker = scratch / f"{key}{markers.HALTED}"
        self.halts_left = _MAX_HALTS

    def halt(self) -> None:
        """Waits to be killed, and returns if that does not happen."""
        streams, alone = _open_streams(), not self._ranks.elsewhere()
        deadline, first_seen = time.monotonic() + self._halt_s, dict[tuple[str, int], float]()
        self.halts_left -= 1
        self._halt_s = min(2 * self._halt_s, _LONGEST_HALT_S)
        voted = committed = False
        try:
            while (self._scratch / markers.STOP).exists():
                time.sleep(_POLL_S)
                sizes, now = _flush(streams), time.monotonic()
                ages = {it[0]: now - first_seen.setdefault(it, now) for it in sizes.items()}
                leaving = now > deadline
                if not (alone or committed):
                    votes = not leaving and (self._scratch / markers.QUIET).exists()
                    committed, voted = self._ranks.all_vote_to_stop(votes - voted), votes
                if leaving and not (committed and now < deadline + _MAX_HALTS * _LONGEST_HALT_S):
                    return
                still = [path for path, age_s in ages.items() if age_s >= _STILL_S]
                thread_id = threading.get_native_id()
                halted = markers.Halted(os.getpid(), thread_id, still, alone or committed)
                partial = self._marker.with_suffix(".halting")
                partial.write_bytes(msgspec.json.encode(halted))
                partial.replace(self._marker)
        finally:
            if voted and not committed:
                self._ranks.all_vote_to_stop(-1)
            self._marker.unlink(missing_ok=True)


def _open_streams() -> list[Any]:
    """Lists the streams that write straight to a file. A compressed one is whole only if closed."""
    streams = [each for each in gc.get_objects() if type(each) is io.TextIOWrapper]
    return [each for each in streams if _is_plain_file(each)]


def _is_plain_file(stream: io.TextIOWrapper) -> bool:
    with suppress(OSError, ValueError):  # It may be closed or detached.
        return type(stream.buffer) in _BUFFERED and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return False


def _flush(streams: list[Any]) -> dict[str, int]:
    """Returns the size of each file that was flushed, by its path."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    sizes = {}
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
            path = Path(f"/proc/self/fd/{stream.fileno()}").readlink()
            sizes[shown_path(path)] = os.fstat(stream.fileno()).st_size
    return sizes
