"""Copies of a model, on which fuseprof's own calls leave no mark on the user's."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from profiler.errors import InputError, summarise
from profiler.torch_compat import hook_dicts
from profiler.workload.building import tensors_in
from profiler.workload.copying import copy_inputs, copy_module
from profiler.workload.sources.live_object import reachable_from


def modules_of(fn: object) -> list[torch.nn.Module]:
    """Lists a module itself, or the modules that a method or a function uses."""
    if isinstance(fn, torch.nn.Module):
        return [fn]
    values = [*reachable_from(fn), *getattr(fn, "__dict__", {}).values()]
    return [*{id(it): it for it in values if isinstance(it, torch.nn.Module)}.values()]


def outside_hooks(fn: object) -> list[tuple[torch.nn.Module, dict[int, Any], int]]:
    """Lists the module, the dict and the key of each hook that is not part of the model.

    A hook is part of it if it holds one of its modules or their containers, or if it comes from an
    installed library that the model's classes come from.
    """
    modules = [module for root in modules_of(fn) for module in root.modules()]
    hooks = [(it, found, key) for it in modules for found in hook_dicts(it) for key in found]
    if not hooks:
        return []
    parts = {id(vars(it)) for it in modules}  # A tuned model may share these with its original.
    parts |= {id(x) for it in modules for x in vars(it).values() if isinstance(x, dict | list)}
    libraries = {kind.__module__.partition(".")[0] for it in modules for kind in type(it).mro()}

    def is_part(hook: Any) -> bool:
        hook = getattr(hook, "__wrapped__", hook)
        name = str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))
        file = str(getattr(sys.modules.get(name), "__file__", ""))
        is_library = name.partition(".")[0] in libraries and "-packages" in file
        return is_library or any(id(getattr(it, "__dict__", it)) in parts for it in _held_by(hook))

    return [(module, found, key) for module, found, key in hooks if not is_part(found[key])]


@contextmanager
def without_outside_hooks(fn: object) -> Iterator[None]:
    """Keeps the user's hooks from firing on fuseprof's own calls."""
    found = outside_hooks(fn)
    saved = [(hooks, hooks.copy()) for _, hooks, _ in found]
    for _, hooks, key in found:
        del hooks[key]
    try:
        yield
    finally:
        for hooks, contents in saved:
            hooks.update(contents)
            for key in contents:  # This restores their order.
                hooks[key] = hooks.pop(key)


def copy_of_model(fn: Any) -> Any:
    """Deep-copies a model. Its hooks still report to their owners outside it."""
    memo: dict[int, Any] = {id(hooks[key]): hooks[key] for _, hooks, key in outside_hooks(fn)}
    try:
        with torch.inference_mode(False):
            copy = copy_module(fn, memo)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise InputError(
            f"The model cannot be copied: {summarise(error)}. Tune it before it is wrapped or "
            "sharded, or apply a plan to it without inputs."
        ) from None
    # A deep copy shares every function, so a closure would go on using the first model's parts.
    for module in [it for it in memo.values() if isinstance(it, torch.nn.Module)]:
        holders: list[Any] = [vars(module), *hook_dicts(module)]
        for functions in holders:
            for key, value in [*functions.items()]:
                if inspect.isfunction(value) and any(id(it) in memo for it in _held_by(value)):
                    functions[key] = _rebound(value, memo)
    return copy


def copy_of_inputs(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Copies a call's inputs, including objects such as a cache that the call may change."""
    memo = {id(x): copy_inputs(x) for x in tensors_in(inputs)}
    return deepcopy(tuple(inputs), memo)


@contextmanager
def dropping_activations() -> Iterator[list[int]]:
    """Lets a forward pass keep nothing for a backward pass. Gives the bytes that it would keep."""
    sizes, seen = list[int](), WeakIdKeyDictionary()

    def drop(x: torch.Tensor) -> None:
        if x not in seen and not isinstance(x, torch.nn.Parameter):
            sizes.append(x.numel() * x.element_size())
        seen[x] = True

    with torch.autograd.graph.saved_tensors_hooks(drop, lambda nothing: nothing):
        yield sizes


def _held_by(hook: Any) -> list[Any]:
    if isinstance(hook, partial):
        return [*_held_by(hook.func), *hook.args, *hook.keywords.values()]
    if inspect.ismethod(hook):
        return [hook.__self__]
    return [_contents(cell) for cell in getattr(hook, "__closure__", None) or ()]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return cell


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    cells = tuple(
        CellType(memo[key]) if (key := id(_contents(cell))) in memo else cell
        for cell in function.__closure__
    )
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
