"""Lists the live tensors of this process, and which part of the memory each is."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, starmap
from typing import Any

import torch

from profiler.explain.memory.records import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    PARAMETERS,
    STATE,
    UNCLASSED,
)
from profiler.torch_compat import tree_leaves
from profiler.torch_compat.memory import local_tensor, own_weights, plain_tensors, saved_tensors
from profiler.trace.events import Held
from profiler.workload.passes import autograd_nodes

_PLAIN = torch.Tensor, torch.nn.Parameter


def census(device: torch.device) -> list[Held]:
    """Returns each storage on the device that Python or an autograd graph can reach."""
    with plain_tensors():
        objects = _instances(torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
        tensors = [it for it in objects if type(it) in _PLAIN]
        weights = [own_weights(it) for it in objects if issubclass(type(it), torch.nn.Module)]
        optimisers = [vars(it) for it in objects if issubclass(type(it), torch.optim.Optimizer)]
        parameters = [it for own, _ in weights for it in own if isinstance(it, torch.Tensor)]
        parameters += [
            parameter
            for it in optimisers
            for group in it.get("param_groups", ())
            for parameter in group["params"]
        ]
        parts: dict[str, Iterable[Any]] = {
            PARAMETERS: parameters,
            BUFFERS: (it for _, buffers in weights for it in buffers),
            GRADIENTS: (it.grad for it in parameters if it.is_leaf),
            STATE: tree_leaves([[*it.get("state", {}).values()] for it in optimisers]),
            ACTIVATIONS: with_graphs([it for it in tensors if it.grad_fn]),
            UNCLASSED: tensors,
        }
        return storages(parts, device)


def with_graphs(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the tensors, and those that their autograd graphs keep."""
    yield from tensors
    for node in autograd_nodes(tensors):
        yield from saved_tensors(node)


def storages(parts: dict[str, Iterable[Any]], device: torch.device) -> list[Held]:
    """Returns each storage of these tensors once, under the first part that has it."""
    found: dict[int, Held] = {}
    for part, tensors in parts.items():
        for tensor in (local_tensor(it) for it in tensors if isinstance(it, torch.Tensor)):
            if held := storage_of(tensor, device):
                found.setdefault(held[0], Held(*held, part))
    return [*found.values()]


def storage_of(tensor: torch.Tensor, device: torch.device) -> tuple[int, int] | None:
    """Returns the address and the bytes of a tensor's storage, if it has one on this device."""
    with suppress(RuntimeError):  # Sparse tensors and those inside vmap have none to ask for.
        if type(tensor) in _PLAIN and tensor.device == device:
            storage = tensor.untyped_storage()
            return (storage.data_ptr(), storage.nbytes()) if storage.nbytes() else None
    return None


def _instances(*bases: type) -> list[Any]:
    """Returns every live instance of these classes, without letting another thread run meanwhile.

    `gc.get_objects()` can hold a tuple that another thread is still building, and that thread fails
    if it resumes while we refer to the tuple. So one call of C code fills and empties the list.
    """
    kinds, found = set[type](), {*bases}
    while found:
        kinds |= found
        found = {*chain.from_iterable(map(type.__subclasses__, found))} - kinds
    ids, everything = {*map(id, kinds)}, list[Any]()
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    pick = compress(everything, map(ids.__contains__, map(id, map(type, everything))))
    empty = starmap(everything.clear, [()])  # It holds itself, and would keep each tensor alive.
    return [*chain(filter(None, fill), pick, filter(None, empty))]
