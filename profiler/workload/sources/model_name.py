"""Reads the text that names a model."""

import re
from pathlib import Path

from profiler.errors import InputError

# With no library named, only its underscore tells a tag such as ".a1_in1k" from a file's suffix.
_LIBRARY_MODEL = re.compile(r"\w+:[\w.-]+|[\w-]+(\.\w+_\w+)?")


def split_source(source: str) -> tuple[Path | None, str]:
    """Returns a file and the name inside it, or else None and the name of a library's model."""
    found = re.fullmatch(r"(.+\.py)(?::(.*))?", source)
    file, name = (Path(found[1]), found[2] or "") if found else (Path(source), "")
    try:
        if file.is_file():
            return file.resolve(), name
    except OSError:  # The text can be too long for a file name.
        pass
    if not found and _LIBRARY_MODEL.fullmatch(source):
        return None, source
    raise InputError(f"There is no file {str(file)[:200]}. Check the path.")


def absolute_model_source(source: str) -> str:
    """Makes a file's path absolute, so that the run can be resumed from another folder."""
    file, name = split_source(source)
    return ":".join(filter(None, [str(file or ""), name]))
