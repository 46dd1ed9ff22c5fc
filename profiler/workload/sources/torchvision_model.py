"""Models from torchvision, which is imported only when one is asked for."""

from importlib import import_module
from typing import Any


def list_models() -> list[str]:
    """Returns the names that `create_model` takes."""
    return list(import_module("torchvision.models").list_models())


def create_model(name: str) -> Any:
    """Builds the model with random weights."""
    return import_module("torchvision.models").get_model(name)
