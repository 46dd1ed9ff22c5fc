"""Loads a model from a TorchScript file or an exported program."""

import logging
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from profiler.errors import InputError
from profiler.torch_compat import jit_load
from profiler.workload.user_model import UserModel

_USE_A_PYTHON_FILE = (
    "Build the model in a Python file, load the weights there, and give FILE.py:NAME."
)


def load_archive(file: Path) -> UserModel:
    """Loads the archive according to its members, since people end every kind with .pt."""
    members = set()
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = {Path(name).name for name in archive.namelist()}
    if members & {"archive_format", "serialized_exported_program.json"}:
        return _load_exported_program(file)
    if "constants.pkl" in members:
        return _load_torchscript(file)
    saved = None
    with suppress(Exception):
        saved = torch.load(file, "meta", weights_only=True)
    if isinstance(saved, dict) or file.suffix == ".safetensors":
        raise InputError(f"{file.name} is a state dict: weights with no code. {_USE_A_PYTHON_FILE}")
    if "data.pkl" in members:
        raise InputError(
            f"{file.name} is from torch.save, which keeps no code. {_USE_A_PYTHON_FILE}"
        )
    raise InputError(
        f"{file.name} is not a whole TorchScript file or exported program. Save it again with "
        "torch.jit.save or torch.export.save, or give FILE.py:NAME."
    )


def _load_torchscript(file: Path) -> UserModel:
    def copy_to(device: torch.device) -> Any:
        with file.open("rb") as data:
            return jit_load(data, device)

    note = "In a TorchScript file, eager is the interpreter with its optimisations off."
    return UserModel("model", file.name, copy_to(torch.device("cpu")), copy_to, file, notes=[note])


def _load_exported_program(file: Path) -> UserModel:
    from torch.export.passes import move_to_device_pass

    logging.getLogger("torch.export").setLevel(logging.ERROR)

    def load() -> Any:
        with file.open("rb") as data:  # Given a path, torch insists that it ends in .pt2.
            return torch.export.load(data)

    def copy_to(device: torch.device) -> Any:
        return move_to_device_pass(load(), device).module()

    program = load()
    examples, keywords = program.example_inputs or ((), {})
    if keywords:
        raise InputError(f"{file.name} takes keyword inputs. Export it with positional ones.")
    note = "An exported program keeps the mode, train or eval, that it was exported in."
    return UserModel("model", file.name, program.module(), copy_to, file, examples, [note])
