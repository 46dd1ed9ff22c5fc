"""Temporary changes to torch's classes and functions, inside a user's program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Sends each call of `owner.name` to `around`, which gets the original and its arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        return around(original, *args, **keywords)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:  # The program may have put its own on top.
            setattr(owner, name, original)
