"""Finds what a program calls its modules, such as `model.net.layer1`.

It never reads a function's local variables. Before Python 3.13, that keeps their values alive.
"""

import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from types import FrameType, ModuleType
from typing import NamedTuple

from torch.nn import Module

from profiler.jobs.users_code import IN_FRAMEWORK, IN_USERS_CODE, callers, distance_from_user


class Name(NamedTuple):
    """A module's path. It begins with a class's name unless `is_variable`."""

    path: str
    is_variable: bool


class ModuleNames:
    """Names modules after the global variables of the code that calls them, or after that call."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Module, Name]] = {}
        self._searched: set[int] = set()

    def get(self, module: Module) -> Name | None:
        """Returns the name of a module that has one already."""
        found = self._known.get(id(module))
        return found[1] if found else None

    def of_called(self, module: Module) -> Name:
        """Names a module that is being called now, and all that is inside it."""
        if not self.get(module):
            self._search_globals()
        if not self.get(module):
            text = _text_of_call()
            self._add(module, Name(self._unused(text or type(module).__name__, module), bool(text)))
        return self._known[id(module)][1]

    def _search_globals(self) -> None:
        frames = (it for it in callers() if _distance(it) == IN_USERS_CODE)
        spaces = [vars(sys.modules["__main__"]), *(frame.f_globals for frame in frames)]
        roots: list[tuple[str, Module]] = []
        for space in spaces:
            if id(space) not in self._searched:
                self._searched.add(id(space))
                roots += _modules_in(space)
        # A variable that points into a model, as a loop's may, must not name that part.
        roots.sort(key=lambda it: (-sum(1 for _ in _inside(it[1], it[0], set())), it[0].count(".")))
        for path, root in roots:
            self._add(root, Name(path, is_variable=True))

    def _add(self, root: Module, name: Name) -> None:
        for path, module in _inside(root, name.path, {*self._known}):
            self._known[id(module)] = module, name._replace(path=path)

    def _unused(self, path: str, module: Module) -> str:
        """Two models must not share a row. Losses and transforms may be made anew for each call."""
        if not any(vars(it).get("_parameters") for _, it in _inside(module, "", set())):
            return path
        taken = {name.path for _, name in self._known.values()}
        paths = (path if number == 1 else f"{path}#{number}" for number in count(1))
        return next(it for it in paths if it not in taken)


def _inside(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    """Unlike `named_modules`, this takes a module that has no hash."""
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in vars(module).get("_modules", {}).items():
            if child is not None:
                yield from _inside(child, f"{path}.{name}", seen)


def _modules_in(variables: dict[str, object]) -> Iterator[tuple[str, Module]]:
    """Also looks inside objects such as a pipeline. It runs none of their code."""
    for name, value in [*variables.items()]:
        if issubclass(type(value), Module):
            yield name, value  # type: ignore[misc]
        elif not issubclass(type(value), type | ModuleType):
            with suppress(AttributeError):
                attributes = [*object.__getattribute__(value, "__dict__").items()]
                yield from (
                    (f"{name}.{k}", v) for k, v in attributes if issubclass(type(v), Module)
                )


def _text_of_call() -> str | None:
    """Returns what stands before the bracket, if the user's own code makes the call."""
    frame = next((it for it in callers() if _distance(it) != IN_FRAMEWORK), None)
    if not frame or _distance(frame) != IN_USERS_CODE:
        return None
    if not (place := inspect.getframeinfo(frame, context=0).positions):
        return None
    line = linecache.getline(frame.f_code.co_filename, place.lineno or 0).encode()
    found = re.match(r"(?!self\()([\w.]+)\(", line[place.col_offset :].decode(errors="replace"))
    return found[1] if found else None


def _distance(frame: FrameType) -> int:
    return distance_from_user(frame.f_code.co_filename)
