"""Finds the trace files that the given paths mean."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_NOT_TRACES = ("run.json",)


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """Files as given, and those under each folder."""
    files: list[Path] = []
    for path in paths:
        found = [file for file in find_json(path) if file.name not in _NOT_TRACES]
        files += found or [path]  # reading it says what is wrong
    return list(dict.fromkeys(files))


def find_json(folder: Path) -> list[Path]:
    """The .json and .json.gz files anywhere under it, but for hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [
            Path(parent, name)
            for name in names
            if name.lower().endswith((".json", ".json.gz")) and not name.startswith(".")
        ]
    return sorted(files, key=_rank_order)


def _rank_order(path: Path) -> str:
    """rank-2 comes before rank-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
