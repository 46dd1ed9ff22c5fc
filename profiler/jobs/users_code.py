"""Tells the user's own code from that of packages, and names places in it."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

IN_USERS_CODE, IN_A_PACKAGE, IN_FRAMEWORK = range(3)

_FRAMEWORK = tuple(
    f"{it}{os.sep}" for it in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_INSTALLED = tuple(sysconfig.get_path(it) + os.sep for it in ("stdlib", "purelib", "platlib"))


@cache
def distance_from_user(file: str) -> int:
    """Says whose code a file holds. The framework is Python, torch and fuseprof."""
    if file.startswith(_FRAMEWORK) or file.startswith("<frozen") or "torchinductor" in file:
        return IN_FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return IN_A_PACKAGE
    return IN_FRAMEWORK if file.startswith(_INSTALLED) else IN_USERS_CODE


def callers() -> Iterator[FrameType]:
    """Yields the frames of this thread's stack, the innermost first."""
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def place(file: str, line: int, function: str) -> str:
    """Names a line as torch's profiler does, without the file's folder."""
    return f"{Path(file).name.encode(errors='replace').decode()}({line}): {function}"
