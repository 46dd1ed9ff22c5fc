"""Models from timm, which is imported only when one is asked for."""

from importlib import import_module
from typing import Any


def list_models() -> list[str]:
    """Returns the names that `create_model` takes."""
    return list(import_module("timm").list_models())


def create_model(name: str) -> Any:
    """Builds the model with random weights."""
    return import_module("timm").create_model(name)
