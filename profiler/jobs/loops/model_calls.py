"""Sees the calls of modules without hooks, which would make compiled code compile again."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from profiler.jobs.users_code import callers
from profiler.torch_compat import is_module_call, map_tensors

Listener = Callable[[torch.nn.Module, object], None]  # It gets the module and its inputs.
# It gets the module, its arguments and its keywords. It returns whether it wants the calls inside.
EarlyListener = Callable[[torch.nn.Module, Sequence[Any], Mapping[str, Any]], bool]


class _Thread(threading.local):
    is_telling = False  # The calls that a listener makes itself are not the program's.
    depth = 0  # So many calls are under way whose inner calls a listener wants.


class ModuleCalls:
    """Tells listeners when a module's call begins or has ended. With none, it costs nothing.

    It misses most calls that are made while another is under way.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._early: list[EarlyListener] = []
        self._plain_call: Any = None
        self._thread = _Thread()

        def call(module: torch.nn.Module, /, *args: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_wanted or self._thread.is_telling:
                return self._plain_call(module, *args, **keywords)
            # Inner modules, and a compiler that looks at them, see torch as it always is.
            self._install(False)
            depth = self._thread.depth
            try:
                if self._tell_early(module, args, keywords):
                    self._thread.depth += 1
                    self._install(self._is_wanted)
                result = self._plain_call(module, *args, **keywords)
            finally:
                self._thread.depth = depth
                self._install(self._is_wanted)
            for listener in self._listeners[:]:
                listener(module, (args, keywords))
            return result

        self._call = call

    def add(self, listener: Listener) -> None:
        """Adds a listener, unless it is there already."""
        if listener not in self._listeners:
            self._listeners.append(listener)
        self._install(True)

    def remove(self, listener: Listener) -> None:
        """Removes a listener, if it is there."""
        with suppress(ValueError):
            self._listeners.remove(listener)
        self._install(self._is_wanted)

    def add_before(self, listener: EarlyListener) -> None:
        """Adds a listener to the beginnings of calls."""
        self._early.append(listener)
        self._install(True)

    def remove_before(self, listener: EarlyListener) -> None:
        """Removes such a listener, if it is there."""
        with suppress(ValueError):
            self._early.remove(listener)
        self._install(self._is_wanted)

    def _tell_early(self, module: torch.nn.Module, args: Any, keywords: Any) -> bool:
        # Another thread's call may have ended, and so let us see one deep inside a model.
        if not self._early or sum(map(is_module_call, callers())) > self._thread.depth:
            return False
        self._thread.is_telling = True
        try:
            return bool(sum(listener(module, args, keywords) for listener in self._early[:]))
        finally:
            self._thread.is_telling = False

    @property
    def _is_wanted(self) -> bool:
        return bool(self._listeners or self._early)

    def _install(self, wanted: bool) -> None:
        module_class: Any = torch.nn.Module
        self._plain_call = self._plain_call or module_class.__call__
        if module_class.__call__ in (self._call, self._plain_call):  # Others may patch it too.
            module_class.__call__ = self._call if wanted else self._plain_call


def is_model_call(module: torch.nn.Module) -> bool:
    """Returns whether a call that has just ended was that of an outermost module with weights."""
    if any(map(is_module_call, callers())):
        return False
    # Transforms and losses are modules too, but have no weights. Freezing hides a module's.
    with suppress(TypeError):  # Torch cannot list the parameters of a module that has no hash.
        return isinstance(module, torch.jit.ScriptModule) or any(True for _ in module.parameters())
    return True


def makes_a_token(inputs: object) -> bool:
    """Returns whether a model's call comes from a `generate` function, and is given token ids."""
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, inputs)
    has_ids = any(it.dtype in (torch.int32, torch.int64) and it.dim() == 2 for it in tensors)
    return has_ids and any(frame.f_code.co_name == "generate" for frame in callers())
