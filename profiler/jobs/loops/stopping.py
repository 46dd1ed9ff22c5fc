"""The command's part in `--stop`: it kills the script at a moment when no file can be cut off.

The measured processes halt at the end of a step. A file that is still open must then be a log: a
text file that such a process opened on its main or its stepping thread, and has flushed.
"""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from profiler.jobs.loops import markers, processes
from profiler.jobs.loops.written_files import Opening, is_users_file, read_journal

_POLL_S, _LAST_VOTES_S = 0.05, 0.5
_NO_HALT = "it did not reach the end of another step"


def stop_when_quiet(
    root: int, scratch: Path, stepping: Collection[int], patience_s: float
) -> str | None:
    """Kills the script's processes, and returns None. Or else it returns what was in the way."""
    deadline, mark = time.monotonic() + patience_s, os.fsencode(scratch)
    obstacle, quiet_at = _NO_HALT, None
    while time.monotonic() < deadline + _LAST_VOTES_S and processes.is_alive(root):
        time.sleep(_POLL_S)
        # Two quiet looks with no opening between them show that no save is between two files.
        journal, halted = read_journal(scratch), _halted(scratch, stepping)
        found = None
        if halted:
            found = _obstacle(scratch, processes.family_of(root, mark), halted, journal)
        if halted is None or found:
            obstacle, quiet_at = found or obstacle, None
            (scratch / markers.QUIET).unlink(missing_ok=True)
        elif quiet_at != len(journal):
            obstacle, quiet_at = "it kept writing files", len(journal)
        else:
            # The other commands' ranks must not be stopped just as this one gives up.
            if time.monotonic() < deadline:
                (scratch / markers.QUIET).touch()
            else:
                (scratch / markers.QUIET).unlink(missing_ok=True)
            obstacle = "its ranks under other commands did not all halt"
            if all(it.all_ranks_agree for it in halted) and _kill(root, scratch, stepping, journal):
                return None
    return obstacle


def _kill(root: int, scratch: Path, stepping: Collection[int], journal: list[Opening]) -> bool:
    """Looks once more while every process is suspended, so that none can begin to write."""
    with processes.frozen(root, os.fsencode(scratch)) as family:
        halted = _halted(scratch, stepping)
        if family is None or halted is None or read_journal(scratch) != journal:
            return False
        if _obstacle(scratch, family, halted, journal):
            return False
        processes.send(family, signal.SIGKILL)
    while any(map(processes.is_alive, family)):
        time.sleep(0.01)
    return True


def _halted(scratch: Path, stepping: Collection[int]) -> list[markers.Halted] | None:
    """Returns what the halted processes say, or None unless every measured one has halted."""
    found = []
    for file in scratch.glob(f"*{markers.HALTED}"):
        with suppress(FileNotFoundError):
            found.append(msgspec.json.decode(file.read_bytes(), type=markers.Halted))
    running = {*filter(processes.is_alive, stepping)} - {each.pid for each in found}
    return found if found and not running else None


def _obstacle(
    scratch: Path, family: set[int], halted: list[markers.Halted], journal: list[Opening]
) -> str | None:
    openers = {(each.pid, each.path): each.thread_id for each in journal}
    logs = {*processes.files_being_written(os.getpid()).values()}
    for each in halted:
        own = processes.files_being_written(each.pid)
        logs.update(path for descriptor, path in own.items() if descriptor <= 2)
        main_and_waiting = each.pid, each.thread_id
        logs.update(it for it in each.text_files if openers.get((each.pid, it)) in main_and_waiting)
    for pid in family:
        for path in processes.files_being_written(pid).values():
            if path not in logs and is_users_file(path, scratch):
                return f"{path} was open for writing"
    resting = {each.thread_id for each in halted}
    for (pid, thread), path in {(it.pid, it.thread_id): it.path for it in journal}.items():
        if thread not in resting and processes.thread_state(pid, thread) in ("R", "D"):
            return f"the thread or child that wrote {path} was still at work"
    return None
