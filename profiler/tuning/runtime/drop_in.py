"""The module that stands in for the original."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, Self

import torch

from profiler.tuning.runtime.dispatch import Dispatcher, is_exported, is_training
from profiler.tuning.runtime.module_copy import copy_original
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.torch_private import MEMBER_DICTS, STATE_DICT_SETTINGS, is_being_traced

# Version 1 of the tuned module kept the original under one of these names.
_OLD_PREFIXES = ("best.original.", "best.", "original.")


class DropIn(torch.nn.Module):
    """Computes what the original does, and has its parameters, submodules, attributes and methods.

    The original is not one of its submodules. It looks up other names there.
    """

    # fuseprof's profiler adds no hooks inside such a module, since it would then run the original.
    _runs_as_a_whole = True
    _dispatcher: Any

    def __init__(self, original: Any, plans: Sequence[Plan], dispatcher: Any = Dispatcher) -> None:
        own = vars(torch.nn.Module())
        if isinstance(original, torch.nn.Module):
            for name in ("training", *MEMBER_DICTS, *STATE_DICT_SETTINGS):
                if hasattr(original, name):
                    del own[name]
        if "training" in own:
            own["training"] = False
        vars(self).update(own, _dispatcher=dispatcher(original, plans))

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """Computes what the original module does."""
        if is_being_traced():
            return self._dispatcher.original(*args, **keywords)
        return self._dispatcher(args, keywords)

    def refresh(self) -> None:
        """Catches up with a change that torch does not show, such as a write through `.data`."""
        self._dispatcher.forget()

    @property
    def _delegate(self) -> Any:
        """The object that nn.Module's methods act on. A function has no members to act on."""
        original = self._dispatcher.original
        return original if isinstance(original, torch.nn.Module) else super()

    def __getattr__(self, name: str) -> Any:
        if name == "_dispatcher" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dispatcher.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        original = self._dispatcher.original
        is_own = name in vars(self) or hasattr(type(self), name)
        if is_own or not isinstance(original, torch.nn.Module):
            vars(self)[name] = value
        else:
            if getattr(original, name, object()) is not value:
                self.refresh()
            setattr(original, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._dispatcher.original, name)
            self.refresh()

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._dispatcher.original)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    # Python looks for these on the class alone. They serve containers such as nn.Sequential.
    def __getitem__(self, key: Any) -> Any:
        return self._dispatcher.original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._dispatcher.original[key] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self._dispatcher.original

    def __len__(self) -> int:
        return len(self._dispatcher.original)

    def __bool__(self) -> bool:
        return True

    def train(self, mode: bool = True) -> Self:
        """Sets the original's mode. In the mode that it was not tuned for, the original runs."""
        if mode or not is_exported(self._dispatcher.original):
            self._delegate.train(mode)
        return self

    def register_parameter(self, *args: Any, **keywords: Any) -> None:
        """Adds a parameter to the original."""
        self._delegate.register_parameter(*args, **keywords)
        self.refresh()

    def register_buffer(self, *args: Any, **keywords: Any) -> None:
        """Adds a buffer to the original."""
        self._delegate.register_buffer(*args, **keywords)
        self.refresh()

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        """Returns the original's state dict."""
        return self._delegate.state_dict(*args, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **keywords: Any) -> Any:
        """Loads a checkpoint of the original, or of a tuned module."""
        if old := self._old_prefix(state_dict, ""):
            metadata = getattr(state_dict, "_metadata", None)
            state_dict = renamed = copy(state_dict)
            _rename(renamed, old, "")
            if metadata:  # This has the version of each module's keys, by the module's name.
                vars(renamed)["_metadata"] = {
                    f"{name}.".removeprefix(old).removesuffix("."): value
                    for name, value in metadata.items()
                    if f"{name}.".startswith(old)
                }
        self.refresh()
        return self._delegate.load_state_dict(state_dict, *args, **keywords)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Torch calls this when a module that contains this one loads a checkpoint."""
        if old := self._old_prefix(state_dict, prefix):
            _rename(state_dict, prefix + old, prefix)
        self.refresh()
        self._delegate._load_from_state_dict(state_dict, prefix, *args)

    def _old_prefix(self, state_dict: Mapping[str, Any], prefix: str) -> str:
        own = self.state_dict().keys()

        def matches(old: str) -> int:
            return sum(f"{prefix}{old}{key}" in state_dict for key in own)

        return max(("", *_OLD_PREFIXES), key=matches)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """Torch calls this for `to`, `half` and their kin, which often change nothing."""

        def convert(tensor: torch.Tensor) -> Any:
            converted = fn(tensor)
            if converted is not tensor:
                self.refresh()
            return converted

        if recurse:  # Many modules override this method without that argument.
            self._delegate._apply(convert)
        else:
            self._delegate._apply(convert, recurse)
        return self


def _rename(state_dict: Any, old: str, new: str) -> None:
    moved = {key: state_dict.pop(key) for key in [*state_dict] if key.startswith(old)}
    state_dict.update({new + key.removeprefix(old): value for key, value in moved.items()})


def apply_plans(
    module: Any, args: Sequence[Any], keywords: dict[str, Any], plans: Sequence[Plan]
) -> DropIn:
    """Returns a tuned copy of the module, which has been built and checked for this call."""
    if is_training(module):
        raise ValueError("These rewrites are for inference. Call module.eval() first.")
    tuned = DropIn(copy_original(module), plans)
    try:
        tuned._dispatcher.prepare(args, keywords)
    except ValueError as error:
        raise ValueError(f"The plan cannot be applied to this module, since {error}.") from None
    return tuned
