"""The files that a script has written, from the journal that its processes keep under --stop."""

import os
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from profiler.files import shown_path
from profiler.jobs.loops import markers

_NOT_THE_USERS = re.compile(
    r"^/(dev|proc|sys)/|/(__pycache__|torchinductor_[^/]*|\.triton|\.nv|\.git)(/|$)"
)
_MAX_SEARCH_S = 1


class Opening(NamedTuple):
    """A thread opened a file for writing."""

    pid: int
    thread_id: int
    path: str


def is_users_file(path: str, scratch: Path) -> bool:
    """Returns whether a file is neither a device, nor a compiler's cache, nor one of ours."""
    return not _NOT_THE_USERS.search(path) and not path.startswith(f"{scratch}/")


def read_journal(scratch: Path) -> list[Opening]:
    """Returns the openings so far, in order."""
    lines = (scratch / markers.JOURNAL).read_bytes().decode(errors="replace").split("\0")[:-1]
    found = filter(None, (re.fullmatch(r"(\d+) (\d+) (.*)", line, re.S) for line in lines))
    return [Opening(int(it[1]), int(it[2]), it[3]) for it in found if is_users_file(it[3], scratch)]


def written_files(scratch: Path, since_ns: int, ours: Path | None) -> list[str]:
    """Lists the files that have changed, those under the working folder first.

    Native code writes unseen by the journal, so the working folder and the journal's folders are
    searched too, for a limited time.
    """
    here, noted = Path.cwd(), {Path(each.path) for each in read_journal(scratch)}
    candidates, deadline = set(noted), time.monotonic() + _MAX_SEARCH_S
    beside = {file.parent for file in noted} - {scratch.parent}
    folders = deque([here, *(folder for folder in beside if not folder.is_relative_to(here))])
    changed = set()
    while candidates or (folders and time.monotonic() < deadline):
        with suppress(OSError):
            if not candidates:
                candidates.update(folders.popleft().iterdir())
            elif not is_users_file(shown_path(path := candidates.pop()), scratch):
                continue
            elif path.is_file() and path.stat().st_mtime_ns >= since_ns:
                changed.add(path)
            elif path.is_dir() and path.is_relative_to(here) and not path.is_symlink():
                folders.append(path)
    kept = [path for path in changed if not (ours and path.is_relative_to(ours.resolve()))]
    names = [path.relative_to(here) if path.is_relative_to(here) else path for path in kept]
    return sorted(map(shown_path, names), key=lambda name: (name.startswith(os.sep), name))
