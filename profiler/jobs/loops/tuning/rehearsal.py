"""Calls a copy of a script's module once, to see whether further calls are harmless, and fit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from profiler import units
from profiler.errors import InputError, summarise
from profiler.jobs.caller_state import outside_autocast, preserve_process_state
from profiler.jobs.loops.tuning.outer_state import preserve_variables
from profiler.jobs.loops.tuning.targets import ScriptCall
from profiler.jobs.memory.room import free_bytes
from profiler.torch_compat import (
    CONVOLUTION_OPS,
    TorchDispatchMode,
    is_compiled_in_place,
    is_sharded,
    tree_leaves,
    written_arguments,
)
from profiler.tuning.copies import copy_of_inputs, dropping_activations, without_outside_hooks
from profiler.tuning.runtime.in_place import runners_of, untuned_copy
from profiler.tuning.snapshot import Snapshot
from profiler.workload.building import is_out_of_memory, module_tensors, tensors_in
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

# These are how many times a search holds each thing. A GPU's search survives running out of memory,
# but on a CPU the system would kill the script.
_CALLS_AT_ONCE = {"cuda": 2, "cpu": 6}
_WEIGHTS_IN_TRAINING, _WEIGHTS_IN_INFERENCE = 12, 6
_OPERANDS_OF_A_LAYER, _OPERANDS_OF_A_CALL = 16, 4
RESERVE_BYTES = 256 << 20  # The search's own code and the libraries' workspaces take this much.


class CannotTune(Exception):
    """The module stays as it is. The message says why, in words that follow "since"."""


class Rehearsal(TorchDispatchMode):
    """What one forward pass does. Creating it raises `CannotTune` if that is not the copy's alone.

    It stops the pass before any op that would reach another rank, or the script's own tensors.
    """

    def __init__(self, call: ScriptCall) -> None:
        super().__init__()
        self.call, self.convolution_bytes, self._largest_bytes = call, 0, 0
        self._weights_bytes = sum(x.nbytes for x in module_tensors(call.module))
        if why := _why_not(call):
            raise CannotTune(why)
        self._require_room(3 * self._weights_bytes)
        with own_calls(call):
            copy = untuned_copy(call.module)
            example = replace(call.example, fn=copy, inputs=copy_of_inputs(call.example.inputs))
            self._own = {*map(_address, [*Snapshot(copy).tensors, *tensors_in(example.inputs)])}
            with (
                torch.set_grad_enabled(call.training),
                torch.compiler.set_stance("force_eager"),
                without_outside_hooks(copy),
                dropping_activations() as saved,
                self,
            ):
                call_of(copy, replace(example, pass_=None))()
        self._saved_bytes = sum(saved)
        if not self.convolution_bytes:
            raise CannotTune("it runs no convolution")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _dense((args, kwargs))
        if "c10d" in op.namespace:
            raise CannotTune("it exchanges tensors with other ranks")
        touched = [x for x in operands if x.requires_grad] + _dense(
            written_arguments(op, args, kwargs or {})
        )
        if any(x.numel() and _address(x) not in self._own for x in touched):
            raise CannotTune("a copy of it would train or change a tensor from outside it")
        result = op(*args, **kwargs or {})
        known = set() if op is torch.ops.aten.lift_fresh.default else {*map(_address, operands)}
        self._own |= {*map(_address, made := _dense(result))} - known
        self._largest_bytes = max(
            [self._largest_bytes, *(x.untyped_storage().nbytes() for x in made)]
        )
        if op in CONVOLUTION_OPS:
            self.convolution_bytes += args[0].nbytes + result.nbytes
        return result

    @property
    def work(self) -> int:
        """A rough measure of the time that the script spends on its convolutions."""
        return self.convolution_bytes * self.call.count * (3 if self.call.training else 1)

    def has_room_for_calls(self) -> bool:
        """Returns whether whole calls can be checked and timed beside the script."""
        call_bytes = self._saved_bytes + _OPERANDS_OF_A_CALL * self._largest_bytes
        copies = _WEIGHTS_IN_TRAINING if self.call.training else _WEIGHTS_IN_INFERENCE
        needed = _CALLS_AT_ONCE[self.call.device.type] * call_bytes + copies * self._weights_bytes
        return needed + RESERVE_BYTES <= free_bytes(self.call.device)

    def require_room_for_layers(self) -> None:
        """Raises `CannotTune` unless single layers can be checked and timed beside the script."""
        self._require_room(_OPERANDS_OF_A_LAYER * self._largest_bytes + 2 * self._weights_bytes)

    def _require_room(self, needed: int) -> None:
        if (needed := needed + RESERVE_BYTES) > (free := free_bytes(self.call.device)):
            raise CannotTune(
                f"a search needs at least {units.size(needed)} of memory beside the script, "
                f"and {units.size(int(free))} is free"
            )

    def example(self) -> Workload:
        """Returns the call with a fresh copy of the module. Use it inside `own_calls`."""
        return replace(self.call.example, fn=untuned_copy(self.call.module))


@contextmanager
def own_calls(call: ScriptCall) -> Iterator[None]:
    """Keeps what the block does from the script, and turns its errors into `CannotTune`."""
    try:
        with ExitStack() as stack:
            stack.enter_context(preserve_process_state(call.device))
            stack.enter_context(preserve_variables(call.module))
            stack.enter_context(torch.no_grad())
            stack.enter_context(outside_autocast(call.device, call.caches_casts))
            yield
    except CannotTune:
        raise
    except InputError as error:
        raise CannotTune(f"{str(error)[0].lower()}{str(error)[1:].partition('. ')[0]}") from None
    except Exception as error:
        why = "it ran out of memory" if is_out_of_memory(error) else summarise(error)
        raise CannotTune(f"the work on a copy of it failed: {why}") from None


def _why_not(call: ScriptCall) -> str:
    modules = [*call.module.modules()]
    tensors = [*module_tensors(call.module), *tensors_in(call.example.inputs)]
    obstacles = {
        "the script has applied a plan to it already": any(map(runners_of, modules)),
        "its weights are sharded": any(map(is_sharded, modules)),
        "it is not on one card or on the CPU": {x.device for x in tensors}
        - {call.device, torch.device("cpu")},
        "`.compile()` keeps every call for itself; use torch.compile(model) to race the two": (
            is_compiled_in_place(call.module)
        ),
        "DDP inside its torch.compile talks to other ranks": any(
            isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in modules
        ),
    }
    return call.failure or next((text for text, holds in obstacles.items() if holds), "")


def _dense(values: Any) -> list[Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
