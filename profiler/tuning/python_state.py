"""Takes a snapshot of the Python state that a model can reach, to find and undo changes to it.

A model can keep state in an attribute, a container, a closure, a global or its class. A captured
graph sees none of these.
"""

import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy
import torch
from torch.nn.parameter import is_lazy

from profiler.torch_compat import jit_attribute_names
from profiler.workload.sources.live_object import names_used

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}
_CONTAINERS = (OrderedDict, dict, list, deque, set)


class Slot(NamedTuple):
    """A place that holds a value, such as an attribute, a global or an item of a list."""

    name: str
    value: Any
    assign: Callable[[Any], object]


class _Holder(NamedTuple):
    """An object with slots, and what they held when the snapshot was taken."""

    found_in: Slot
    read: Callable[[], dict[Any, Slot]]
    saved: dict[Any, Slot]
    refill: Callable[[], object]  # This undoes the addition or removal of slots.


class PythonState:
    """A snapshot of all that a module or a function reaches, outside torch and Python itself.

    As a context manager, it restores the snapshot on exit.
    """

    def __init__(self, fn: object) -> None:
        self._holders: list[_Holder] = []
        self._arrays: list[tuple[Slot, Any]] = []  # Each tensor or array comes with a copy.
        # Whether an iterator has advanced cannot be seen.
        self.iterators: list[Slot] = []
        seen: dict[int, object] = {}
        pending = deque([Slot(getattr(fn, "__name__", "self"), fn, lambda _: None)])
        while pending:
            slot = pending.popleft()
            if id(slot.value) not in seen:
                seen[id(slot.value)] = slot.value
                pending += self._visit(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changes(self) -> list[Slot]:
        """Lists the slots that have changed. A container that grew or shrank counts as a whole."""
        changed = [slot for slot, copy in self._arrays if not _same(slot.value, copy)]
        for holder in self._holders:
            now, saved = holder.read(), holder.saved
            if now.keys() != saved.keys() and isinstance(holder.found_in.value, _CONTAINERS):
                changed.append(holder.found_in)
            else:
                changed += [
                    slot
                    for key, slot in now.items()
                    if key not in saved or not _same(slot.value, saved[key].value)
                ]
        return changed

    def restore(self) -> None:
        """Undoes every change since the snapshot."""
        for holder in self._holders:
            if holder.read().keys() != holder.saved.keys():
                holder.refill()
            now = holder.read()
            for key, slot in holder.saved.items():
                if key not in now or now[key].value is not slot.value:
                    slot.assign(slot.value)
        for slot, copy in self._arrays:
            if _same(array := slot.value, copy):
                continue
            if array.shape == copy.shape and array.dtype == copy.dtype:
                array[...] = copy
            else:
                array.data = copy.clone()

    def _visit(self, slot: Slot) -> list[Slot]:
        """Records one value, and returns the slots that it leads to."""
        value = slot.value
        if isinstance(value, torch.Tensor):
            opaque = is_lazy(value) or value.is_quantized or value.is_meta
            if not opaque and value.layout == torch.strided:
                self._arrays.append((slot, value.detach().clone()))
            return []
        if isinstance(value, numpy.ndarray):
            self._arrays.append((slot, value.copy()))
            return []
        if isinstance(value, Iterator):
            self.iterators.append(slot)
        if inspect.isfunction(value):
            return self._visit_function(slot)
        if inspect.ismethod(value):
            return [_part(slot, value.__self__), _part(slot, value.__func__)]
        if isinstance(value, staticmethod | classmethod):
            return [_part(slot, value.__func__)]
        if isinstance(value, property):
            return [_part(slot, value.fget)]
        if isinstance(value, partial):
            return [_part(slot, each) for each in (value.func, value.args, value.keywords)]
        if isinstance(value, tuple):
            # A tuple's item can be replaced only by replacing the tuple.
            return [_part(slot, item) for item in value]
        if isinstance(value, _CONTAINERS):
            refill = partial(_refill, value, _contents(value))
            return [*self._hold(slot, partial(_items, slot), refill), *self._visit_object(slot)]
        return self._visit_object(slot)

    def _visit_object(self, slot: Slot) -> list[Slot]:
        value = slot.value
        if isinstance(value, torch.jit.ScriptModule):
            return self._hold(slot, partial(_script_attributes, slot), lambda: None)
        kind = value if isinstance(value, type) else type(value)
        always = isinstance(value, torch.nn.Module | SimpleNamespace)
        if isinstance(value, ModuleType) or (_in_library(kind.__module__) and not always):
            return []
        classes = [Slot(each.__name__, each, lambda _: None) for each in kind.__mro__]
        return [*self._hold_attributes(slot), *classes]

    def _visit_function(self, slot: Slot) -> list[Slot]:
        fn = slot.value
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        if _in_library(fn.__globals__.get("__name__")):
            # A library's decorator may wrap the user's function.
            return [_part(slot, getattr(fn, "__wrapped__", None))]
        names = names_used(fn.__code__)

        def variables() -> dict[Any, Slot]:
            found = {
                name: Slot(name, fn.__globals__[name], partial(fn.__globals__.__setitem__, name))
                for name in names & fn.__globals__.keys()
            }
            return found | _cell_values(cells)

        slots = self._hold(slot, variables, lambda: None)
        for each in list(slots):
            if isinstance(each.value, ModuleType) and not _in_library(each.value.__name__):
                slots += self._hold_attributes(each, names)
        defaults = [_part(slot, fn.__defaults__), _part(slot, fn.__kwdefaults__)]
        return [*slots, *self._hold_attributes(slot), *defaults]

    def _hold_attributes(self, slot: Slot, only: set[str] | None = None) -> list[Slot]:
        read = partial(_attributes, slot, only)
        before = read()

        def remove_new() -> None:
            for name in read().keys() - before.keys():
                delattr(slot.value, name)

        return self._hold(slot, read, remove_new)

    def _hold(
        self, slot: Slot, read: Callable[[], dict[Any, Slot]], refill: Callable[[], object]
    ) -> list[Slot]:
        self._holders.append(holder := _Holder(slot, read, read(), refill))
        return list(holder.saved.values())


def _in_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _part(slot: Slot, value: object) -> Slot:
    return slot._replace(value=value)


def _base(container: object) -> Any:
    """Returns the built-in type to work through, since a subclass's methods can do anything."""
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))


def _contents(container: Any) -> list[tuple[Any, Any]]:
    members = _base(container).__iter__(container)
    if isinstance(container, dict):
        return [(key, dict.__getitem__(container, key)) for key in members]
    return list(enumerate(members))


def _items(slot: Slot) -> dict[Any, Slot]:
    container, pairs = slot.value, _contents(slot.value)
    if isinstance(container, set):
        return {item: _part(slot, item) for _, item in pairs}
    owner, _, attribute = slot.name.rpartition(".")
    in_module = attribute in ("_modules", "_parameters", "_buffers")
    return {
        key: Slot(
            f"{owner}.{key}" if in_module else f"{slot.name}[{key!r}]",
            value,
            partial(_base(container).__setitem__, container, key),
        )
        for key, value in pairs
    }


def _refill(container: Any, saved: list[tuple[Any, Any]]) -> None:
    base = _base(container)
    base.clear(container)
    for key, value in saved:
        if isinstance(container, dict):
            base.__setitem__(container, key, value)
        else:
            (set.add if base is set else base.append)(container, value)


def _attributes(slot: Slot, only: set[str] | None) -> dict[Any, Slot]:
    owner = slot.value
    values = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, type):
        assign = partial(setattr, owner)
    else:
        assign = partial(object.__setattr__, owner)  # A module's own checks would refuse a value.
        values |= {n: getattr(owner, n, None) for n in getattr(type(owner), "__slots__", ())}
    return {
        name: Slot(f"{slot.name}.{name}", value, partial(assign, name))
        for name, value in values.items()
        if (name == "__call__" or not name.startswith("__")) and (only is None or name in only)
    }


def _script_attributes(slot: Slot) -> dict[Any, Slot]:
    names = jit_attribute_names(slot.value)
    return {
        (path, name): Slot(
            ".".join(filter(None, (slot.name, path, name))), value, partial(setattr, module, name)
        )
        for path, module in slot.value.named_modules()
        for name in names
        if not isinstance(value := getattr(module, name, module), torch.nn.Module)
    }


def _cell_values(cells: dict[str, CellType]) -> dict[Any, Slot]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = Slot(name, cell.cell_contents, partial(setattr, cell, "cell_contents"))
    return found


def _same(a: Any, b: Any) -> bool:
    """Compares numbers, text, tensors and sequences by value, and anything else by identity."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor | numpy.ndarray) and isinstance(b, torch.Tensor | numpy.ndarray):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        equal: Any = (a == b) | ((a != a) & (b != b))  # A NaN differs from itself.
        return bool(equal.all())
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int | float | str | torch.device | torch.dtype) and a == b
