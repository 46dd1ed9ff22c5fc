"""Measures another method of a model than its `forward`."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from profiler.errors import InputError, unknown
from profiler.workload.user_model import UserModel


class MethodCall(torch.nn.Module):
    """A module whose `forward` is one method of the model inside it."""

    def __init__(self, model: Any, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """Calls the method."""
        return getattr(self.model, self.method)(*args, **keywords)


def method_of(model: UserModel, method: str) -> Any:
    """Returns the bound method, or raises InputError."""
    owner = model.original
    if not isinstance(owner, torch.nn.Module):
        raise InputError(f"{model.name} is a function, which has no methods. Leave out --method.")
    if not callable(found := getattr(owner, method, None)):
        names = [
            name
            for name, value in vars(type(owner)).items()
            if inspect.isfunction(value) and not name.startswith("_")
        ]
        raise unknown(f"method of {model.name}:", method, names)
    return found


def calling_method(model: UserModel, method: str) -> UserModel:
    """Returns the model with this method in the place of its `forward`."""
    return replace(
        model,
        name=f"{model.name}.{method}",
        original=MethodCall(model.original, method),
        copy_to=lambda device: MethodCall(model.copy_to(device), method),
    )
