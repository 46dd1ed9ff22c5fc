"""Measures how long this process's threads wait for a core, which shows a busy neighbour."""

import os
from contextlib import suppress
from pathlib import Path
from time import perf_counter


class CpuWait:
    """Counts the waiting from when it is created. Only Linux reports it."""

    def __init__(self) -> None:
        self._before, self._start = _seconds_waited(), perf_counter()

    def share(self) -> float | None:
        """Returns the waiting of all threads as a share of the time passed, or None if unknown."""
        elapsed_s, now = perf_counter() - self._start, _seconds_waited()
        waited_s = sum(seconds - self._before.get(name, 0) for name, seconds in now.items())
        return waited_s / elapsed_s if any(now.values()) else None


def _seconds_waited() -> dict[str, float]:
    """Returns each thread's time in the run queue, and the time that a hypervisor took."""
    waited = {}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread may have ended.
            waited[task.name] = int((task / "schedstat").read_text().split()[1]) / 1e9
    if waited:
        ours = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        rows = map(str.split, Path("/proc/stat").read_text().splitlines())
        steal = [int(row[8]) for row in rows if row and row[0] in ours]
        waited["steal"] = sum(steal) / max(len(steal), 1) / os.sysconf("SC_CLK_TCK")
    return waited
