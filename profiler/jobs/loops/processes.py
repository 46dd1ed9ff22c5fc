"""The processes of a script, as Linux shows them under /proc."""

import os
import signal
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from profiler.files import shown_path

# These free the script's shared memory once it has gone, and then end by themselves.
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_FREEZING_S = 1


def family_of(root: int, mark: bytes) -> set[int]:
    """Lists a process, its descendants, and the orphans that have `mark` in their environment."""
    children, found = defaultdict(list), [root]
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = _status(folder)[:2]
            command = (folder / "cmdline").read_bytes()
            if state != "Z" and not any(name in command for name in _CLEANERS):
                children[int(parent)].append(int(folder.name))
                if mark in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def is_alive(pid: int) -> bool:
    """Returns whether a process has not ended. Without /proc, it counts until it is reaped."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return thread_state(pid, pid) != "Z"


def thread_state(pid: int, thread: int) -> str | None:
    """Returns a thread's state, as the letter that `ps` shows, or None if it has ended."""
    with suppress(OSError):
        return _status(Path(f"/proc/{pid}/task/{thread}"))[0]
    return None


def files_being_written(pid: int) -> dict[int, str]:
    """Returns the files on disk that a process has open for writing, by their descriptors."""
    found = {}
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                # A link's own permissions say how its file was opened.
                facts, writable = link.stat(), link.lstat().st_mode & stat.S_IWUSR
                if writable and stat.S_ISREG(facts.st_mode) and facts.st_nlink:
                    found[int(link.name)] = shown_path(link.readlink())
    return found


def send(pids: Iterable[int], number: signal.Signals) -> None:
    """Sends a signal to those of the processes that are still there."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


@contextmanager
def frozen(root: int, mark: bytes) -> Iterator[set[int] | None]:
    """Suspends a whole family, so that nothing changes while it is looked at, and lists it.

    It gives None if a thread cannot be suspended soon, as when it waits for a slow disk.
    """
    suspended: set[int] = set()
    deadline = time.monotonic() + _FREEZING_S
    try:
        while time.monotonic() < deadline:
            is_still = all(map(_is_suspended, suspended))
            if not (new := family_of(root, mark) - suspended) and is_still:
                yield suspended
                return
            suspended |= new
            send(new, signal.SIGSTOP)
        yield None
    finally:
        send(suspended, signal.SIGCONT)


def _is_suspended(pid: int) -> bool:
    with suppress(OSError):
        threads = [int(folder.name) for folder in Path(f"/proc/{pid}/task").iterdir()]
        return all(thread_state(pid, each) in (None, "T", "t", "Z") for each in threads)
    return True


def _status(folder: Path) -> list[str]:
    return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
