"""Carries `profiler.step()` and the start of `profiler.record()` to whatever is recording."""

import sys
from collections.abc import Callable
from typing import Literal


def listeners(event: Literal["step", "record"]) -> list[Callable[[], None]]:
    """Returns the process's one list of those who listen for this event.

    It is kept on `sys`, because `fuseprof run` hides its own copy of this package from a script.
    """
    found: list[Callable[[], None]] = vars(sys).setdefault(f"_fuseprof_{event}_listeners", [])
    return found


def announce(event: Literal["step", "record"]) -> None:
    """Tells each listener of the event."""
    for listener in listeners(event)[:]:
        listener()
