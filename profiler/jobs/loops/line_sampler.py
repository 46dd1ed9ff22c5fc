"""Samples where the user's code is. Unlike `with_stack`, that gives the line, and costs little."""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from profiler.jobs.users_code import IN_A_PACKAGE, IN_USERS_CODE, distance_from_user, place

_INTERVAL_S = 0.001


class LineSampler(threading.Thread):
    """Samples the thread that creates it, for as long as `goes_on` returns true."""

    def __init__(self, goes_on: Callable[[], bool]) -> None:
        super().__init__(name="fuseprof line sampler", daemon=True)
        self.lines: list[tuple[int, str]] = []  # Each is a time, and a place in the code.
        self._sampled, self._goes_on = threading.get_ident(), goes_on

    def run(self) -> None:
        """Takes the samples."""
        while self._goes_on():
            time.sleep(_INTERVAL_S)
            if line := _users_line(sys._current_frames().get(self._sampled)):
                self.lines.append((time.time_ns(), line))


def _users_line(frame: FrameType | None) -> str | None:
    """Returns the innermost frame of the user's own files, or else of an installed package."""
    found: dict[int, FrameType] = {}
    while frame and IN_USERS_CODE not in found:
        found.setdefault(distance_from_user(frame.f_code.co_filename), frame)
        frame = frame.f_back
    if not (best := found.get(IN_USERS_CODE) or found.get(IN_A_PACKAGE)):
        return None
    return place(best.f_code.co_filename, best.f_lineno, best.f_code.co_name)
