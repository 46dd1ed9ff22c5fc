"""Picks the modules of a script that are tuned as a whole, and notes how the script calls them."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from profiler.errors import summarise
from profiler.jobs.loops.model_calls import ModuleCalls
from profiler.jobs.loops.module_names import ModuleNames, Name
from profiler.torch_compat import in_backward_pass, is_being_traced, is_compiled
from profiler.tuning.copies import copy_of_inputs
from profiler.tuning.plan import Shapes, sorted_shapes
from profiler.workload.building import module_tensors, tensors_in
from profiler.workload.keywords import Keywords
from profiler.workload.scenario import Workload

_MAIN_SHARE = 0.8  # A part with all the convolutions and this share of the weights is the model.
_SHAPES_THAT_VARY = 4  # A module that is called with so many shapes is tuned for any size.
_WRAPPERS = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel


@dataclass
class ScriptCall:
    """One form in which the script calls a module. `example` has the module itself."""

    module: Module
    name: Name
    example: Workload
    shapes: Shapes
    device: torch.device
    caches_casts: bool  # Dynamo compiles again if this setting of autocast's changes.
    failure: str = ""  # This says why its inputs could not be kept.
    count: int = 1
    # If its sizes vary, these are the smallest inputs, and `example` has the largest.
    smallest: Sequence[Any] = ()

    @property
    def training(self) -> bool:
        """Whether its outputs need gradients."""
        return bool(self.example.pass_)

    def keep_inputs(self) -> None:
        """Replaces the script's own inputs by copies, which it cannot change or free."""
        try:
            with torch.inference_mode(False):
                inputs = copy_of_inputs(self.example.inputs)
        except Exception as error:
            inputs, self.failure = (), f"its inputs cannot be copied: {summarise(error)}"
        self.example = Workload(
            self.module, inputs, pass_=self.example.pass_, autocast=self.example.autocast
        )


class Targets:
    """Tells `on_call` of each call of a target before it runs, until this is closed.

    After an error of its own or of `on_call`, it closes, and `failure` says why.
    """

    def __init__(self, calls: ModuleCalls, on_call: Callable[[ScriptCall], None]) -> None:
        self._calls, self._on_call, self._names = calls, on_call, ModuleNames()
        self._lock, self.failure = threading.RLock(), ""
        calls.add_before(self.before)

    def close(self) -> None:
        """Stops watching."""
        self._calls.remove_before(self.before)
        self._names = ModuleNames()

    def before(self, module: Module, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Looks at a call that is about to begin, and returns whether targets lie inside it."""
        with self._lock:
            try:
                return self._look_at(module, args, keywords)
            except Exception as error:
                self.failure = f"its modules could not be watched: {summarise(error)}"
                self.close()
                return False

    def _look_at(self, module: Module, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        if in_backward_pass() or is_being_traced() or torch.utils.data.get_worker_info():
            return False
        if not _count_filters(module):
            return False
        name = self._names.of_called(module)
        if _only_surrounds(module):
            return True
        inputs = (*args, Keywords(keywords)) if keywords else tuple(args)
        given = tensors_in(inputs)
        tensors = [*module_tensors(module), *given]
        device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        casting = torch.is_autocast_enabled(device.type)
        example = Workload(
            module,
            inputs,
            pass_="forward_backward" if training else None,
            autocast=torch.get_autocast_dtype(device.type) if casting else None,
        )
        shapes = sorted_shapes(() if x.is_nested else x.shape for x in given)
        caches_casts = torch.is_autocast_cache_enabled()
        self._on_call(ScriptCall(module, name, example, shapes, device, caches_casts))
        return False


class CallLog:
    """Keeps the inputs of the largest and the smallest call of each module in each mode."""

    def __init__(self) -> None:
        self._largest: dict[tuple[int, bool], ScriptCall] = {}
        self._smallest: dict[tuple[int, bool], ScriptCall] = {}
        self._shapes = defaultdict[tuple[int, bool], Counter[Shapes]](Counter)

    def add(self, call: ScriptCall) -> None:
        """Counts a call. Of equally large ones, it keeps that whose inputs need most gradients."""
        key, size = (id(call.module), call.training), _elements(call)
        self._shapes[key][call.shapes] += 1
        largest, smallest = self._largest.get(key), self._smallest.get(key)
        rank = size, _gradients_wanted(call)
        if not largest or rank > (_elements(largest), _gradients_wanted(largest)):
            call.keep_inputs()
            self._largest[key], self._smallest[key] = call, smallest or call
        elif smallest and size < _elements(smallest):
            call.keep_inputs()
            self._smallest[key] = call

    def main_calls(self) -> list[ScriptCall]:
        """Returns each module's largest call, in training if it has such calls."""
        for key, call in self._largest.items():
            call.count, smallest = self._shapes[key].total(), self._smallest[key]
            if len(self._shapes[key]) >= _SHAPES_THAT_VARY and smallest is not call:
                call.smallest = smallest.example.inputs
        calls = sorted(self._largest.values(), key=lambda it: it.training)
        self._largest, self._smallest = {}, {}
        return [*{id(it.module): it for it in calls}.values()]


def _elements(call: ScriptCall) -> int:
    return sum(map(prod, call.shapes))


def _gradients_wanted(call: ScriptCall) -> int:
    return sum(x.requires_grad for x in tensors_in(call.example.inputs))


def _weights_of(module: Module) -> list[torch.Tensor]:
    """A module with no hash cannot list its parameters, and could not be tuned either."""
    try:
        return [x for x in module.parameters() if not is_lazy(x)]
    except TypeError:
        return []


def _count_filters(module: Module) -> int:
    """Counts the weights that could be a convolution's, in a layer or for a function."""
    return sum(x.dim() > 2 for x in _weights_of(module))


def _only_surrounds(module: Module) -> bool:
    """Returns whether this is a wrapper, or a head or a loss around the model proper.

    Those talk to other ranks, trainers and loggers, and leave a search little to gain.
    """
    if is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    if isinstance(module, _WRAPPERS):
        return True
    # Under DDP, Lightning puts its whole step in the place of `forward`.
    if hasattr(type(module), "training_step") and "forward" in vars(module):
        return True
    filters, size = _count_filters(module), sum(x.numel() for x in _weights_of(module))
    return any(
        _count_filters(part) == filters
        and sum(x.numel() for x in _weights_of(part)) >= _MAIN_SHARE * size
        for part in module.children()
        # A bare layer would lose its epilogue, and a list of layers is never called.
        if [*part.children()] and type(part).forward is not Module.forward
    )
