"""Finds where a loop's steps end, without any change to the loop."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from profiler.jobs.loops.listeners import listeners
from profiler.jobs.loops.model_calls import ModuleCalls, is_model_call, makes_a_token
from profiler.jobs.loops.patching import wrapped
from profiler.runs.records import ONE_TOKEN
from profiler.torch_compat import around_each_call, backward_entry, in_backward_pass, never_compiled

_UPDATES_TO_TAKE_OVER = 20  # An optimiser takes over from one that has rested this long.


class Source(IntEnum):
    """What ends a step. A higher one overrides a lower one."""

    MODULE = 1
    TOKEN = 2
    OPTIMISER = 3
    EXPLICIT = 4

    @property
    def sentence(self) -> str:
        """Tells the user what a step is."""
        return {
            Source.MODULE: "A step ends with a call of the outermost module.",
            Source.TOKEN: ONE_TOKEN,
            Source.OPTIMISER: "A step ends with an optimiser's update.",
            Source.EXPLICIT: "A step ends with profiler.step().",
        }[self]


class StepSources(ExitStack):
    """Calls `on_step` at the end of each step, and never inside autograd, until it is closed."""

    def __init__(self, on_step: Callable[[Source], None]) -> None:
        super().__init__()
        self._on_step, self._best = on_step, Source.MODULE
        self._optimiser: Callable[[], object] = lambda: None
        self._other_updates = Counter[int]()
        self._deferred: Source | None = None  # This ends a step once the backward pass returns.
        self._watches_backward = False
        self.listening = True
        listeners("step").append(self._explicit)
        self.callback(listeners("step").remove, self._explicit)
        self._hook = register_optimizer_step_post_hook(never_compiled(self._updated))
        self.callback(self._remove_hook)

    def _remove_hook(self) -> None:
        self._hook.remove()

    def _report(self, source: Source) -> None:
        self._best = max(source, self._best)
        if source < self._best:
            return
        if not in_backward_pass():
            self._on_step(source)
        elif source >= Source.OPTIMISER:  # A module that is called there is being recomputed.
            self._deferred = source
            self.watch_backward()

    def watch_backward(self) -> None:
        """Lets a step end after a backward pass. Without this, the first such step is missed."""
        if not self._watches_backward:
            self._watches_backward = True
            self.enter_context(wrapped(*backward_entry(), never_compiled(self._backward)))

    def _backward(self, run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        result = run(*args, **keywords)
        if self._deferred and not in_backward_pass():
            source, self._deferred = self._deferred, None
            self._report(source)
        return result

    def _explicit(self) -> None:
        self._report(Source.EXPLICIT)

    def _updated(self, optimiser: object, *_: object) -> None:
        """Where there are several optimisers, the first one's updates count."""
        if not self.listening:
            return
        self._other_updates[id(optimiser)] += 1
        if not self._optimiser() or self._other_updates[id(optimiser)] > _UPDATES_TO_TAKE_OVER:
            self._optimiser = ref(optimiser)
        if optimiser is self._optimiser():
            self._other_updates.clear()
            self._report(Source.OPTIMISER)


class ScriptStepSources(StepSources):
    """Also takes the calls of the model for steps, unless an optimiser shows that this is training.

    `on_call` is told when a call of the model begins, and `on_training` when an optimiser is made.
    """

    def __init__(
        self,
        on_step: Callable[[Source], None],
        on_call: Callable[[], None],
        on_training: Callable[[], None],
    ) -> None:
        super().__init__(on_step)
        self._on_call, self._on_training = on_call, on_training
        self.calls = ModuleCalls()
        self._seen = WeakValueDictionary[int, torch.nn.Module]()  # A module need not be hashable.
        self._leave_model: Callable[[], None] | None = None
        self._is_training = self._needs_calls = False
        self.enter_context(wrapped(torch.optim.Optimizer, "__init__", self._make_optimiser))
        self.enter_context(wrapped(torch, "compile", self._compile))
        self.callback(self._forget_model)
        self.calls.add(self._consider)

    def watch_calls(self) -> None:
        """Keeps `on_call` informed, whatever ends the steps."""
        self._needs_calls = True
        if not self._leave_model:
            self.calls.add(self._consider)

    def _remove_hook(self) -> None:
        # Torch may be going through its hooks, and a compiled update would compile again.
        self.listening = False

    def _make_optimiser(self, init: Callable[..., None], *args: Any, **keywords: Any) -> None:
        if not self._is_training:
            self._is_training = True
            self._on_training()
        if not self._needs_calls:
            self._forget_model()
        init(*args, **keywords)

    def _compile(self, compile: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """A model that is compiled after its first calls is called in another way from then on."""
        if self._leave_model:
            self._forget_model()
            self.calls.add(self._consider)
        return compile(*args, **keywords)

    def _report(self, source: Source) -> None:
        if source > self._best and source >= Source.OPTIMISER and not self._needs_calls:
            self._forget_model()
        super()._report(source)

    def _consider(self, module: torch.nn.Module, inputs: object) -> None:
        """The model is the first to be called twice. What is called once is part of the set-up."""
        if self._leave_model or not is_model_call(module):
            return
        was_seen, self._seen[id(module)] = id(module) in self._seen, module
        if was_seen:
            source = Source.TOKEN if makes_a_token(inputs) else Source.MODULE
            self.calls.remove(self._consider)
            self._leave_model = around_each_call(
                module, self._on_call, lambda: self._report(source)
            )
            self._report(source)

    def _forget_model(self) -> None:
        self.calls.remove(self._consider)
        if self._leave_model:
            self._leave_model()
        self._leave_model = None
