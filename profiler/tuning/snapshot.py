"""Saves a model's state and restores it in place, so that many calls can start from the same one.

A fresh copy for each call would not do: Dynamo may guard an object's identity, and a CUDA graph
holds the weights' addresses.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import compress
from operator import is_
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from profiler.tuning.copies import modules_of
from profiler.workload.sources.live_object import reachable_from

_DEPTH, _MAX_ITEMS = 3, 10_000  # Further from a module lies the program's state, not the model's.


class Snapshot:
    """The contents of a model's attributes and containers, and the values of its tensors."""

    def __init__(self, fn: Any) -> None:
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._tensors = {id(x): x for x in named_weights(fn).values()}
        self._modules: set[int] = set()
        for value in (
            *modules_of(fn),
            *([] if isinstance(fn, torch.nn.Module) else reachable_from(fn)),
        ):
            self._visit(value, _DEPTH)
        self.tensors = [*self._tensors.values()]
        self._values = [x.detach().clone() for x in self.tensors]

    def has_other_contents(self) -> bool:
        """Returns whether an attribute or a container holds something else now."""
        return any(_differs(*each) for each in self._containers.values())

    def restore(self, values: Sequence[Tensor] | None = None) -> None:
        """Undoes what calls have changed. `tensors` get these values instead of their own."""
        for container, items in self._containers.values():
            if _differs(container, items):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(items[::2], items[1::2], strict=True))
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)
        for generator, state in self._generators:
            generator.set_state(state)
        self.restore_values(values)

    def restore_values(self, values: Sequence[Tensor] | None = None) -> None:
        """Undoes only what calls have written to the tensors."""
        by_device = defaultdict[torch.device, list[tuple[Tensor, Tensor]]](list)
        for tensor, value in zip(self.tensors, values or self._values, strict=True):
            if tensor.shape != value.shape:
                tensor.data = value.clone()
            else:
                by_device[tensor.device].append((tensor, value))
        for pairs in by_device.values():
            # The host waits for each device once, and not for each of its tensors.
            changed = torch.stack([(tensor != value).any() for tensor, value in pairs]).tolist()
            for tensor, value in compress(pairs, changed):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(value)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.nn.Module):
            if id(value) not in self._modules:
                self._modules.add(id(value))
                self._visit(vars(value), _DEPTH + 1)
        elif isinstance(value, Tensor):
            if _is_plain(value) and value.is_leaf:
                self._tensors.setdefault(id(value), value)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, dict | list | set | deque | tuple):
            if depth > 0 and len(value) <= _MAX_ITEMS and id(value) not in self._containers:
                if not isinstance(value, tuple):
                    self._containers[id(value)] = value, _items(value)
                for item in [*(value.values() if isinstance(value, dict) else value)]:
                    self._visit(item, depth - 1)
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
            self._visit(vars(value), depth - 1)


def named_weights(fn: Any) -> dict[str, Tensor]:
    """Returns the parameters and buffers, and the tensors that a function closes over."""
    found = [] if isinstance(fn, torch.nn.Module) else reachable_from(fn)
    named = [(f"weight {n}", x) for n, x in enumerate(found) if isinstance(x, Tensor)]
    for index, module in enumerate(modules_of(fn)):
        members = *module.named_parameters(), *module.named_buffers()
        named += [(f"{name}{'*' * index}", x) for name, x in members]
    return dict({id(x): (name, x) for name, x in named if _is_plain(x)}.values())


def settle(
    fn: Any, first_call: Callable[[], object], other_call: Callable[[], list[Tensor]]
) -> None:
    """Makes `first_call`, and keeps what that adds to the model only if it is mere setting up.

    Such are a library's hooks, or a table that is filled once: another call changes nothing more,
    and has the outputs that it has without them. Dynamo then compiles the form that lasts.
    """
    before, kept, has_run = Snapshot(fn), None, False
    try:
        first_call()
        has_run = True
        if before.has_other_contents():
            before.restore_values()
            after, with_them = Snapshot(fn), other_call()
            if not after.has_other_contents():
                before.restore()
                without = other_call()
                if len(without) == len(with_them) and all(map(torch.equal, without, with_them)):
                    kept = after
    except (ValueError, IndexError, AssertionError):  # The model may refuse the other inputs.
        if not has_run:
            raise
    finally:
        (kept or before).restore()


def _is_plain(x: Tensor) -> bool:
    return not (is_lazy(x) or x.is_meta or x.is_nested) and x.layout == torch.strided


def _items(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return [each for pair in container.items() for each in pair] if is_dict else [*container]


def _differs(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) != len(items) or not all(map(is_, now, items))
