"""A script's command line as a run may store it, with nothing in it that could be a secret."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath

HIDDEN = "…"
_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,9}(\.\d{0,10})?|\.\d{1,10})([eE][-+]?\d{1,3})?", re.ASCII)
_OPTION = re.compile(r"--([A-Za-z][\w.-]{0,63})?|-[A-Za-z]", re.ASCII)
_OVERRIDE = re.compile(r"[+~]{0,2}[a-z_][a-z0-9_./-]{0,63}")  # Hydra's settings are named so.
_NAMES_A_SECRET = re.compile(r"(token|pass(word|wd|code|phrase)?|pwd|secret|key|pin|auth)$", re.I)


def shareable_command(words: Sequence[str]) -> str:
    """Returns the program, the options' names and plain numbers, and hides every other value."""
    kept = [PurePath(words[0]).name]
    if kept == ["python"]:
        kept += words[1:3] if words[1:2] == ["-m"] else [PurePath(it).name for it in words[1:2]]
    shown, option = [*map(shlex.quote, kept)], ""
    for word in words[len(kept) :]:
        shown.append(_shareable(word, option))
        option = word if _OPTION.fullmatch(word) else ""
    return " ".join(shown)


def shareable_note(note: str) -> str:
    """Hides the values in the command that earlier releases stored whole, as a run's first note."""
    if not note.startswith("python "):
        return note
    try:
        return shareable_command(shlex.split(note))
    except ValueError:
        return f"python {HIDDEN}"


def _shareable(word: str, option: str) -> str:
    """`option` is the word before, if that may be waiting for its value."""
    name, equals, value = word.partition("=")
    if _NAMES_A_SECRET.search(option) and not re.fullmatch(r"--[a-z_-]+", name):
        return HIDDEN
    if _NUMBER.fullmatch(word) or _OPTION.fullmatch(word):
        return word
    # After an option, or with nothing but padding after the sign, such a word is itself a value.
    is_override = _OVERRIDE.fullmatch(name) and not option and value.strip("=")
    if equals and (_OPTION.fullmatch(name) or is_override):
        is_plain = _NUMBER.fullmatch(value) and not _NAMES_A_SECRET.search(name)
        return f"{name}={value if is_plain else HIDDEN}"
    # A short option can have its value joined to it.
    return f"{word[:2]}{HIDDEN}" if _OPTION.fullmatch(word[:2]) and not option else HIDDEN
