"""Finds the trace files that the given paths mean."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_NOT_TRACES = ("run.json",)


def find_traces(paths: Iterable[Path]) -> list[Path]:
    """Returns each file as given, and the traces under each folder."""
    files: list[Path] = []
    for path in paths:
        found = [file for file in find_json(path) if file.name not in _NOT_TRACES]
        files += found or [path]  # Reading an empty folder will report the error.
    return list(dict.fromkeys(files))


def find_json(folder: Path) -> list[Path]:
    """Returns the .json and .json.gz files anywhere under the folder, except hidden ones."""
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
    """Pads numbers, so that rank-2 sorts before rank-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
