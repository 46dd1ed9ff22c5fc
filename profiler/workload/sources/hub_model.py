"""Models of transformers and diffusers. Only the installed library's own code is ever run."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from profiler.errors import InputError
from profiler.workload.sources.hub_files import (
    CONFIG,
    PREFIX,
    PREPROCESSOR,
    has_weights,
    library_for,
    model_folder,
    read_json,
)
from profiler.workload.sources.input_text import Input
from profiler.workload.user_model import UserModel, model_in_memory

_LOADING = {"use_safetensors": True, "local_files_only": True}


def load_hub_model(source: str) -> UserModel:
    """Loads a model with its own weights, or with random ones if it has no safetensors."""
    folder, path = model_folder(source), Path(source.removeprefix(PREFIX))
    name = f"{PREFIX}{path.name}" if path.is_absolute() else source
    config, is_trained = read_json(folder / CONFIG), has_weights(folder)
    package = import_module(library := library_for(name, config))
    kind = _class_in(package, config)
    if not kind or any("/" in it for it in _implementations(config)):
        raise InputError(
            f"{name} needs code that {library} {package.__version__} does not have, and fuseprof "
            "runs none from the hub. Upgrade, or load it in a Python file of your own."
        )
    if library == "diffusers":
        model = kind.from_pretrained(folder, **_LOADING) if is_trained else kind.from_config(config)
    elif is_trained:
        model = kind.from_pretrained(folder, trust_remote_code=False, **_LOADING)
    else:
        settings = package.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = getattr(kind, "from_config", kind)(settings)
    weights = "its own weights" if is_trained else "random weights, since it has no safetensors"
    note = f"This is {library}' {type(model).__name__}, with {weights}."
    found = model_in_memory(model, name, notes=[note], ignores_other_keywords=True)
    return replace(found, usual_inputs=_usual_inputs(model, folder))


def _class_in(package: Any, config: dict[str, Any]) -> Any:
    """Returns the library's class for this model, if it has one."""
    if "_class_name" not in config and "auto_map" not in config and not config.get("architectures"):
        return package.AutoModel
    name = config.get("_class_name") or next(iter(config.get("architectures") or ()), "")
    kind = getattr(package, str(name), None)
    return kind if isinstance(kind, type) and issubclass(kind, torch.nn.Module) else None


def _implementations(config: Any, is_inside: bool = False) -> Iterator[str]:
    """A setting such as `attn_implementation` can name a repository of kernels."""
    if isinstance(config, dict):
        for key, value in config.items():
            yield from _implementations(value, is_inside or "implementation" in key)
    elif is_inside:
        yield str(config)


def _usual_inputs(model: Any, folder: Path) -> list[Input]:
    """Returns one image of the size that a vision model was made for."""
    if getattr(model, "main_input_name", None) != "pixel_values":
        return []
    sizes = read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).is_file() else {}
    size = getattr(model.config, "image_size", None) or sizes.get("crop_size") or sizes.get("size")
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    sides = size if isinstance(size, list | tuple) else (size, size)
    shape = (1, getattr(model.config, "num_channels", None), *sides)
    return [Input(shape, name="pixel_values")] if all(type(it) is int for it in shape) else []  # type: ignore[arg-type]
