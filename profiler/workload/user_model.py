"""A user's own layer or model, as every source hands it over."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from profiler.errors import InputError
from profiler.workload.copying import copy_module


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


def model_in_memory(fn: Callable[..., Any], name: str, **fields: Any) -> UserModel:
    """Wraps a module or a function that already exists. `fields` are those of `UserModel`."""

    def copy_to(device: torch.device) -> Callable[..., Any]:
        copy = copy_module(fn)
        return copy.to(device) if isinstance(copy, torch.nn.Module) else copy

    return UserModel("model", name, fn, copy_to, **fields)


def check_input_count(model: UserModel, count: int) -> None:
    """Raises InputError if the model's signature does not take this many positional inputs."""
    forward: Any = getattr(model.original, "forward", model.original)
    if isinstance(model.original, torch.jit.ScriptModule):
        has_default = {a.name: a.has_default_value() for a in forward.schema.arguments[1:]}
    else:
        try:
            parameters = inspect.signature(forward).parameters.values()
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            return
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
