"""Finds the variable of the user's that keeps tensors, and the line that adds to it."""

import ast
import inspect
import linecache
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from profiler.jobs.memory.census import storages, with_graphs
from profiler.jobs.users_code import IN_USERS_CODE, distance_from_user, place
from profiler.torch_compat.memory import node_number, plain_tensors
from profiler.trace.events import Holder
from profiler.workload.passes import autograd_nodes

_CONTAINERS = list, dict, deque, set
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MAX_DEPTH, _MAX_ENTRIES, _MAX_ITEMS = 3, 200, 100_000


class _Variable(NamedTuple):
    name: str
    path: tuple[str, ...]  # These names and keys lead to it.
    value: Any
    file: str  # The code in this file is the likeliest to add to it.


class Holders:
    """The containers and the results with graphs that the user's code names, as they are now.

    It keeps none of them alive.
    """

    def __init__(self, frames: Iterable[FrameType]) -> None:
        with plain_tensors():
            self._before = {_key(it): _extent(it.value) for it in _variables(frames)}

    def grown(self, frames: Iterable[FrameType], device: torch.device, steps: int) -> Holder | None:
        """Returns the variable that has gained the most memory, if one has grown in each step."""
        with plain_tensors():
            gains = [
                (variable, added)
                for variable in _variables(frames)
                if (added := _added(variable.value, self._before.get(_key(variable)), steps))
            ]
            found = _largest(gains, device, ())
        return found[0] if found else None


def largest_holder(
    frames: Iterable[FrameType], device: torch.device, known: Iterable[int]
) -> tuple[Holder, int] | None:
    """Returns the container with the most memory beyond these addresses, and its bytes."""
    with plain_tensors():
        variables = (it for it in _variables(frames) if _is(it.value, _CONTAINERS))
        contents = [(it, _items(it.value)) for it in variables if len(it.value) > 2]
        return _largest(contents, device, known)


def _largest(
    contents: list[tuple[_Variable, list[Any]]], device: torch.device, known: Iterable[int]
) -> tuple[Holder, int] | None:
    best, most, known = None, 0, set(known)
    for variable, items in contents:
        tensors = [*_tensors(items, _MAX_DEPTH)]
        held = storages({"": (it for it in with_graphs(tensors) if not _is_weight(it))}, device)
        # Of containers inside each other, the innermost comes last.
        if (size := sum(it.size_bytes for it in held if it.address not in known)) >= max(most, 1):
            best, most = (variable, any(it.grad_fn for it in tensors)), size
    return (Holder(best[0].name, _adding_line(best[0]), best[1]), most) if best else None


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def _key(variable: _Variable) -> object:
    """A running sum is a new tensor after each step, so it is known by the way to it."""
    return id(variable.value) if _is(variable.value, _CONTAINERS) else variable.path


def _extent(value: Any) -> int:
    return len(value) if _is(value, _CONTAINERS) else node_number(value.grad_fn)


def _added(value: Any, before: int | None, steps: int) -> list[Any]:
    """Returns a container's new items, or a result whose graph reaches back to earlier steps."""
    if _is(value, _CONTAINERS):
        count = len(value) - (before or 0)
        return _items(value)[-count:] if count >= max(steps - 1, 2) else []
    if before is None or node_number(value.grad_fn) <= before:
        return []
    return [value] if before in map(node_number, autograd_nodes([value])) else []


def _is(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this runs no code of a proxy object."""
    return issubclass(type(value), kinds)


def _items(container: Any) -> list[Any]:
    return [*dict.values(container)] if _is(container, dict) else [*container]


def _tensors(items: Iterable[Any], depth: int) -> Iterator[torch.Tensor]:
    for item in islice(items, _MAX_ITEMS):
        if _is(item, torch.Tensor):
            yield item
        elif depth and _is(item, (tuple, *_CONTAINERS)):
            inner = _items(item)
            # A long list is looked into only if it begins with what could hold a tensor.
            if (inner and not _is(inner[0], (int, float, str))) or len(inner) < _MAX_ENTRIES:
                yield from _tensors(inner, depth - 1)


def _variables(frames: Iterable[FrameType]) -> Iterator[_Variable]:
    spaces = [(it.f_code.co_filename, it) for it in frames]
    seen: set[int] = set()
    for file, frame in spaces:
        if distance_from_user(file) == IN_USERS_CODE:
            yield from _inside(_Variable("", (), None, file), _locals(frame), seen)
    for file, module in _users_modules():
        yield from _inside(_Variable("", (), None, file), dict(vars(module)), seen)


def _users_modules() -> Iterator[tuple[str, ModuleType]]:
    for module in [*sys.modules.values()]:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(file) is str and distance_from_user(file) == IN_USERS_CODE:
            yield file, module


def _locals(frame: FrameType) -> dict[str, Any]:
    """Returns a frame's local variables, without keeping their tensors alive.

    Before Python 3.13, reading `f_locals` leaves a copy of them in the frame, so that is cleared.
    """
    code, given = frame.f_code, frame.f_locals
    values = dict(given)
    if code.co_flags & inspect.CO_OPTIMIZED and type(given) is dict:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            given.pop(name, None)
    return values


def _inside(
    owner: _Variable, values: dict[Any, Any], seen: set[int], *, are_items: bool = False
) -> Iterator[_Variable]:
    for key, value in values.items():
        if id(value) in seen or type(key) is not str or key.startswith("__"):
            continue
        # A dict's key is the user's data and could be a secret, so the name leaves it out.
        name = f"{owner.name}[…]" if are_items else f"{owner.name}.{key}".removeprefix(".")
        variable = _Variable(name, (*owner.path, key), value, owner.file)
        if _is(value, torch.Tensor):
            if value.grad_fn:
                yield variable
            continue
        seen.add(id(value))
        if _is(value, _CONTAINERS):
            yield variable
        if len(variable.path) > _MAX_DEPTH:
            continue
        if _is(value, dict) and len(value) <= _MAX_ENTRIES:
            yield from _inside(variable, dict(dict.items(value)), seen, are_items=True)
        elif not _is(value, (type, ModuleType, torch.optim.Optimizer)):
            yield from _inside(variable, _attributes(value), seen)


def _attributes(value: Any) -> dict[str, Any]:
    """A module's own weights and hooks are left out, and its submodules count as attributes."""
    with suppress(AttributeError, TypeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if not _is(value, torch.nn.Module):
            return attributes
        own = {name: it for name, it in attributes.items() if name not in _MODULES_OWN}
        return own | dict(attributes.get("_modules", {}).items())
    return {}


_MODULES_OWN = {*vars(torch.nn.Module())}


def _adding_line(variable: _Variable) -> str | None:
    """Returns the one statement in the user's files that adds to a variable of this name."""
    name = variable.name.partition("[")[0] if variable.name.endswith("]") else variable.name
    name = name.rpartition(".")[2]
    for files in ([variable.file], {file for file, _ in _users_modules()}):
        found = [line for file in files for line in _adding_lines(file, name)]
        if found:
            return found[0] if len(set(found)) == 1 else None
    return None


def _adding_lines(file: str, name: str) -> Iterator[str]:
    def visit(node: ast.AST, function: str) -> Iterator[str]:
        if name in map(_root_name, _added_to(node)):
            yield place(file, getattr(node, "lineno", 0), function)
        inner = node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else function
        for child in ast.iter_child_nodes(node):
            yield from visit(child, inner)

    with suppress(SyntaxError, ValueError):
        yield from visit(ast.parse("".join(linecache.getlines(file))), "<module>")


def _added_to(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _ADDING:
            return [owner]
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]):
            return [target]
        case ast.Assign(targets=[target], value=ast.BinOp(left=left, right=right)):
            return [target] if _root_name(target) in map(_root_name, (left, right)) else []
    return []


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
