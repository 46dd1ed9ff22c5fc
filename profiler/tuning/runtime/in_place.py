"""Makes a model's method go through a runner, and leaves the model an instance of its own class.

The model gets a subclass with its class's name. The runner belongs to that subclass, so the model's
own attributes stay as they were, and a replica of it is tuned too.
"""

import copyreg
import weakref
from collections.abc import Callable
from copy import deepcopy
from functools import partial, update_wrapper, wraps
from inspect import ismethod
from types import MethodType
from typing import Any

import msgspec
import torch

from profiler.errors import InputError
from profiler.tuning.copies import copy_of_model
from profiler.tuning.plan_files import read_plan
from profiler.tuning.runtime.runner import Runner

SAVED_MODULE_VERSION = 2
_RUNNERS, _ORIGINAL_CLASS = "_fuseprof_runners", "_fuseprof_original_class"


class TunedFunction:
    """Stands for a function or a method, which cannot be changed in place."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Calls the function."""
        return self.fn(*args, **keywords)

    def __getstate__(self) -> Any:
        """A method is pickled by its name, under which its owner may now hold this object."""
        fn = self.fn
        return (fn.__func__, fn.__self__) if ismethod(fn) else (fn,)

    def __setstate__(self, state: Any) -> None:
        TunedFunction.__init__(self, MethodType(*state) if len(state) > 1 else state[0])


def runners_of(model: object) -> dict[str, Runner]:
    """Returns a model's runners by the names of their methods, the latest last."""
    return getattr(type(model), _RUNNERS, {})


def attach(model: Any, runner: Runner) -> Any:
    """Tunes a module in place, and returns it. A function or a method gets a new object."""
    if not isinstance(model, torch.nn.Module | TunedFunction):
        model = TunedFunction(model)
    method = "__call__" if isinstance(model, TunedFunction) else runner.plan.method
    if not callable(getattr(model, method, None)):
        raise InputError(
            f"The plan is for the method {method!r}, which {type(model).__name__} does not have. "
            "Apply it to the module that has."
        )
    others = {name: it for name, it in runners_of(model).items() if name != method}
    _set_class(model, others | {method: runner})
    return model


def hand_over(model: Any, runner: Runner) -> Any:
    """Attaches the runner to the object that the user gets, and closes it when that is freed."""
    if earlier := runners_of(model).get(runner.plan.method):
        earlier.close()
    weakref.finalize(model := attach(model, runner), runner.close).atexit = False
    return model


def take_over_classes(runner: Runner, earlier: Runner) -> None:
    """Gives a runner another's classes. What Dynamo has compiled holds for those classes alone."""
    for (base, own, *_), cls in earlier.classes.items():
        live = getattr(cls, _RUNNERS)
        live |= {name: runner for name in live if live[name] is earlier}
        runner.classes[base, own, *live.values()] = cls


def detach(model: Any) -> None:
    """Undoes `attach`."""
    for runner in runners_of(model).values():
        runner.close()
    if _ORIGINAL_CLASS in vars(type(model)):
        object.__setattr__(model, "__class__", _original_class(model))
    else:  # FSDP or a parametrization has put a class of its own on top.
        runners_of(model).clear()


def untuned(model: Any) -> Any:
    """Returns the function that a tuned one stands for. Anything else is returned as it is."""
    return model.fn if isinstance(model, TunedFunction) else model


def untuned_copy(model: Any) -> Any:
    """Returns a deep copy that runs as it was written."""
    detach(copy := copy_of_model(untuned(model)))
    return copy


def sharing_state(model: Any) -> Any:
    """Returns an untuned object with the very same attributes, or else the function itself."""
    return _untuned_twin(model) if isinstance(model, torch.nn.Module) else untuned(model)


def callable_for(model: Any, runner: Runner) -> Any:
    """Returns what the user calls to run a tuned model under this runner."""
    is_method = isinstance(model, torch.nn.Module) and runner.plan.method != "forward"
    return getattr(model, runner.plan.method) if is_method else model


def _original_class(model: object) -> Any:
    return vars(type(model)).get(_ORIGINAL_CLASS, type(model))


def _set_class(model: Any, runners: dict[str, Runner], own: frozenset[str] | None = None) -> None:
    """`own` has the methods that the instance itself holds, as TorchScript's and wrappers' do."""
    base, last = _original_class(model), [*runners.values()][-1]
    if base is type(model):  # An earlier class of ours may lie beneath one of FSDP's.
        runners_of(model).clear()
    own = frozenset(runners.keys() & vars(model).keys()) if own is None else own
    if (key := (base, own, *runners.values())) not in last.classes:
        live = dict(runners)
        names = {name: _tuned_method(base, name, live, name in own) for name in runners}
        names |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
        names |= {"__doc__": base.__doc__, "__reduce_ex__": _reduce, "__deepcopy__": _deepcopy}
        if hasattr(last.interface, "__getattr__"):
            names["__getattr__"] = _either_attribute(base, last.interface)
        names |= {_RUNNERS: live, _ORIGINAL_CLASS: base}
        bases = (base,) if issubclass(base, last.interface) else (base, last.interface)
        last.classes[key] = type(base)(base.__name__, bases, names)
    object.__setattr__(model, "__class__", last.classes[key])


def _tuned_method(base: type, name: str, runners: dict[str, Runner], is_own: bool) -> Any:
    def run(function: Any, self: Any, /, *args: Any, **keywords: Any) -> Any:
        # The user's own torch.compile sees the model as it was written.
        if torch.compiler.is_dynamo_compiling() or name not in runners:
            return function(self, *args, **keywords)
        return runners[name](function, self, args, keywords)

    def get(self: Any) -> Any:
        held = vars(self)[name]
        return update_wrapper(partial(run, partial(_call_held, held), self), held, updated=())

    if is_own:
        return property(get, lambda self, value: vars(self).__setitem__(name, value))
    original = getattr(base, name)
    return wraps(original)(
        lambda self, /, *args, **keywords: run(original, self, *args, **keywords)
    )


def _call_held(held: Any, module: Any, /, *args: Any, **keywords: Any) -> Any:
    return held(*args, **keywords)


def _either_attribute(base: Any, interface: Any) -> Any:
    """The model's own parameters and submodules win a clash of names."""
    own = getattr(base, "__getattr__", interface.__getattr__)

    def __getattr__(self: Any, name: str) -> Any:
        try:
            return own(self, name)
        except AttributeError:
            if name not in interface.__annotations__:
                raise
        return interface.__getattr__(self, name)

    return __getattr__


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    base = _original_class(self)
    if hasattr(base, "__deepcopy__"):
        memo[id(self)] = copy = base.__deepcopy__(_untuned_twin(self), memo)
    else:  # Its parts may refer back to it.
        memo[id(self)] = copy = object.__new__(base)
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
    if runners := deepcopy(_runners_for_copies(self)):
        for name in runners:
            getattr(copy, name)  # TorchScript puts a method on the instance when it is first used.
        _attach_to_copy(copy, runners, None)
    return copy


def _runners_for_copies(model: Any) -> dict[str, Runner]:
    return {name: it for name, it in runners_of(model).items() if it.goes_with_copies}


def _untuned_twin(model: Any) -> Any:
    twin = object.__new__(_original_class(model))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin


def _reduce(self: Any, protocol: int) -> Any:
    base, runners = _original_class(self), _runners_for_copies(self)
    if not runners:  # The file must open without fuseprof.
        make, *rest = _untuned_twin(self).__reduce_ex__(protocol)
        # Pickle lets `__newobj__` name no class but the object's very own.
        is_new = make is vars(copyreg)["__newobj__"]
        return (
            (vars(copyreg)["_reconstructor"], (base, object, None), *rest[1:])
            if is_new
            else (make, *rest)
        )
    saved = {
        name: (msgspec.to_builtins(it.plan), it.interface, it.found) for name, it in runners.items()
    }
    if base.__reduce__ is not object.__reduce__:  # A GraphModule is rebuilt from its code.
        return restore, (SAVED_MODULE_VERSION, _untuned_twin(self), saved, None)
    own = frozenset(runners.keys() & vars(self).keys())
    return restore, (SAVED_MODULE_VERSION, base, saved, own), self.__getstate__()


def restore(version: int, original: Any, saved: dict[str, Any], own: frozenset[str] | None) -> Any:
    """Makes a tuned model that pickle then fills. Saved modules name this function."""
    if version > SAVED_MODULE_VERSION:
        raise InputError("This module was saved by a newer release of fuseprof. Upgrade fuseprof.")
    model, runners = object.__new__(original) if isinstance(original, type) else original, {}
    for name, (plan, interface, found) in saved.items():
        runners[name] = Runner(read_plan(plan), interface)
        runners[name].found = found
    _attach_to_copy(model, runners, own)
    return model


def _attach_to_copy(model: Any, runners: dict[str, Runner], own: frozenset[str] | None) -> None:
    """Tunes a deep copy or an unpickled model. Its runners are closed when it is freed."""
    _set_class(model, runners, own)
    for runner in runners.values():
        weakref.finalize(model, runner.close).atexit = False
