"""Samples where the user's code is. Unlike `with_stack`, that gives the line, and costs little."""

import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType

import torch

IN_USERS_CODE, IN_A_PACKAGE, IN_FRAMEWORK = range(3)

_INTERVAL_S = 0.001
_FRAMEWORK = tuple(
    f"{it}{os.sep}" for it in (Path(torch.__file__).parent, Path(__file__).parents[2])
)
_INSTALLED = tuple(sysconfig.get_path(it) + os.sep for it in ("stdlib", "purelib", "platlib"))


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
    name = Path(best.f_code.co_filename).name.encode(errors="replace").decode()
    return f"{name}({best.f_lineno}): {best.f_code.co_name}"


@cache
def distance_from_user(file: str) -> int:
    """Says whose code a file holds. The framework is Python, torch and fuseprof."""
    if file.startswith(_FRAMEWORK) or file.startswith("<frozen") or "torchinductor" in file:
        return IN_FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return IN_A_PACKAGE
    return IN_FRAMEWORK if file.startswith(_INSTALLED) else IN_USERS_CODE
