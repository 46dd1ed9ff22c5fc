"""Restores the script's variables that a module's `forward` can reach, which no copy covers."""

import dis
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy
import torch

from profiler.jobs.users_code import IN_USERS_CODE, distance_from_user


@contextmanager
def preserve_variables(model: torch.nn.Module) -> Iterator[None]:
    """Restores the globals and closures of the user's code, with generators and containers."""
    methods = (it for kind in {*map(type, model.modules())} for it in _methods_of(kind))
    waiting, seen = [*methods], set[FunctionType]()
    with ExitStack() as stack:
        while waiting:
            function = waiting.pop()
            if (
                function in seen
                or distance_from_user(function.__code__.co_filename) != IN_USERS_CODE
            ):
                continue
            seen.add(function)
            for value, put_back in _variables_of(function):
                stack.callback(put_back, value)
                stack.callback(_restorer(value))
                waiting += [value] if isinstance(value, FunctionType) else []
        yield


def _methods_of(kind: Any) -> list[FunctionType]:
    """Returns `forward`, and the methods that it may call."""
    names, found = ["forward"], {}
    for name in names:
        if name not in found and isinstance(method := getattr(kind, name, None), FunctionType):
            found[name] = method
            names += method.__code__.co_names
    return [*found.values()]


def _variables_of(function: FunctionType) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    space = function.__globals__
    for name in _global_names(function.__code__) & space.keys():
        yield space[name], partial(space.__setitem__, name)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents, partial(setattr, cell, "cell_contents")


def _global_names(code: CodeType) -> set[str]:
    own = {it.argval for it in dis.get_instructions(code) if it.opname.endswith("_GLOBAL")}
    return own.union(*(_global_names(it) for it in code.co_consts if isinstance(it, CodeType)))


def _restorer(value: Any) -> Callable[[], object]:
    """Returns a function that gives a generator or a container its present state again."""
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, dict | set | list | deque):
        return partial(_refill, value, copy(value))
    return lambda: None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
