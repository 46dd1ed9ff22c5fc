"""The error that users see, and helpers that word its message."""

import difflib
import math
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_OWN_FOLDERS = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))


class InputError(Exception):
    """Bad input. The message names the cause and the way out."""


def unknown_with_hint(kind: str, name: str, known: Iterable[str]) -> str:
    """Says that a name is not among `known`, and suggests the nearest one."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {kind} {name!r}.{hint}"


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among `known`, which it lists."""
    choices = list(known)
    listing = f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return InputError(unknown_with_hint(kind, name, choices) + listing)


def check_seconds(name: str, seconds: float | None) -> None:
    """Raises InputError unless `seconds` is None or a finite number above 0."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"{name} must be a number of seconds above 0, not {seconds:g}.")


def summarise(error: BaseException, file: Path | None = None) -> str:
    """Describes an exception in one line, with the last line of the user's code that it passed.

    That is `file`, or any other that belongs neither to fuseprof nor to an installed package.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # TorchScript's interpreter puts a traceback first and the cause last.
    text = lines[-1 if "TorchScript interpreter" in lines[0] else 0] if lines else ""
    frames = traceback.extract_tb(error.__traceback__)
    inside = [frame for frame in frames if _is_users(Path(frame.filename), file)]
    where = f" ({Path(inside[-1].filename).name}, line {inside[-1].lineno})" if inside else ""
    return f"{type(error).__name__}: {text[:300].rstrip(':.')}".rstrip(": ") + where


def _is_users(source: Path, file: Path | None) -> bool:
    installed = {"site-packages", "dist-packages"} & set(source.parts)
    ours_or_pythons = any(map(source.is_relative_to, _OWN_FOLDERS))
    return source == file or (source.is_absolute() and not (installed or ours_or_pythons))
