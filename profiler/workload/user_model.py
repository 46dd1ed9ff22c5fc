"""A user's own layer or model, as every source hands it over."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal

import torch

from profiler.errors import InputError, unknown
from profiler.workload.copying import copy_module
from profiler.workload.sources.input_text import Input


@dataclass(frozen=True)
class UserModel:
    """A layer, a model or a function of tensors, with a way to make fresh copies of it."""

    kind: Literal["layer", "model"]
    name: str
    original: Callable[..., Any]  # This is inspected, but never called or changed.
    copy_to: Callable[[torch.device], Callable[..., Any]]
    file: Path | None = None
    example_inputs: Sequence[Any] = ()
    notes: list[str] = field(default_factory=list)
    # A function finds these in its closure or its globals, so copying it does not copy them.
    captured_tensors: Sequence[torch.Tensor] = ()
    usual_inputs: Sequence[Input] = ()  # These serve if none are given.
    ignores_other_keywords: bool = False  # Its `**kwargs` would swallow a misspelt name.


def model_in_memory(fn: Callable[..., Any], name: str, **fields: Any) -> UserModel:
    """Wraps a module or a function that already exists. `fields` are those of `UserModel`."""

    def copy_to(device: torch.device) -> Callable[..., Any]:
        copy = copy_module(fn)
        return copy.to(device) if isinstance(copy, torch.nn.Module) else copy

    return UserModel("model", name, fn, copy_to, **fields)


def check_inputs(model: UserModel, inputs: Sequence[Input]) -> None:
    """Raises InputError if the model's signature does not take these inputs."""
    names = [it.name for it in inputs if it.name]
    if not names:
        check_input_count(model, len(inputs))
    elif signature := _signature_of(model):
        kinds = {name: it.kind for name, it in signature.parameters.items()}
        known = input_names(model)
        takes_any = Parameter.VAR_KEYWORD in kinds.values() and not model.ignores_other_keywords
        if wrong := [name for name in names if name not in known and not takes_any]:
            raise unknown(f"input of {model.name}:", wrong[0], known)
        try:
            signature.bind(*inputs[: -len(names)], **dict.fromkeys(names))
        except TypeError as error:
            raise InputError(
                f"{model.name} cannot take these inputs: {error}. It has {', '.join(known)}."
            ) from None


def input_names(model: UserModel) -> list[str]:
    """Lists the names under which the model takes inputs."""
    parameters = signature.parameters.values() if (signature := _signature_of(model)) else ()
    return [it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]


def _signature_of(model: UserModel) -> inspect.Signature | None:
    forward: Any = getattr(model.original, "forward", model.original)
    if isinstance(forward, torch.ScriptMethod):
        arguments: Any = forward.schema.arguments[1:]
        defaults = {
            it.name: None if it.has_default_value() else Parameter.empty for it in arguments
        }
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature(
            [Parameter(name, kind, default=it) for name, it in defaults.items()]
        )
    try:
        return inspect.signature(forward)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return None


def check_input_count(model: UserModel, count: int) -> None:
    """Raises InputError if the model's signature does not take this many positional inputs."""
    if not (signature := _signature_of(model)):
        return
    parameters = signature.parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    has_default = {p.name: p.default is not p.empty for p in positional}
    required, total = list(has_default.values()).count(False), len(has_default)
    if not required <= count <= total:
        wanted = f"{required} to {total}" if required < total else total
        noun = "input" if total == 1 else "inputs"
        raise InputError(
            f"{model.name} takes {wanted} {noun} ({', '.join(has_default)}), not {count}. "
            "Give one for each."
        )
