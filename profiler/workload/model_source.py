"""Reads the text that names a model."""

import re
from pathlib import Path

from profiler.errors import InputError


def split_source(source: str) -> tuple[Path | None, str]:
    """A file and the name inside it; or no file, and the name of a library's model."""
    found = re.fullmatch(r"(.+\.py)(?::(.*))?", source)
    file, name = (Path(found[1]), found[2] or "") if found else (Path(source), "")
    try:
        if file.is_file():
            return file.resolve(), name
    except OSError:  # such as a name that is too long
        pass
    if not found and re.fullmatch(r"(\w+:)?[\w-]+", source):
        return None, source
    raise InputError(f"There is no file {str(file)[:200]}. Check the path.")


def portable_model(source: str) -> str:
    file, name = split_source(source)
    return ":".join(filter(None, [str(file or ""), name]))
