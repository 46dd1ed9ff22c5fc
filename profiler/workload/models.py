"""Loads a model from a TorchScript file, an exported program, a Python file or a library."""

import copy
import importlib
import inspect
import logging
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from profiler.errors import InputError, summarise, unknown
from profiler.workload.building import is_out_of_memory
from profiler.workload.input_text import Input
from profiler.workload.loading import import_file
from profiler.workload.model_source import split_source
from profiler.workload.subject import Subject

_LIBRARIES = ("torchvision", "timm")
_BRING_CODE = "Build the model in a Python file, load the weights there, and give FILE.py:NAME."


def model_subject(source: str, inputs: Sequence[Input]) -> Subject:
    file, name = split_source(source)
    try:
        if file is None:
            subject = _from_library(name)
        else:
            subject = _from_python(file, name) if file.suffix == ".py" else _from_archive(file)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        shown = file.name if file else name
        if is_out_of_memory(error):
            raise InputError(f"{shown} does not fit in memory. Try a part of it.") from None
        raise InputError(f"Cannot load {shown}: {summarise(error, file)}.") from None
    if not (inputs or subject.examples):
        raise InputError(f"{subject.name} needs its inputs, such as --input 1x3x224x224.")
    check_input_count(subject, len(inputs or subject.examples))
    return subject


def in_memory(fn: Callable[..., Any], name: str, **more: Any) -> Subject:
    def make(device: torch.device) -> Callable[..., Any]:
        twin = deep_copy(fn)
        return twin.to(device) if isinstance(twin, torch.nn.Module) else twin

    return Subject("model", name, fn, make, **more)


def check_input_count(subject: Subject, count: int) -> None:
    forward: Any = getattr(subject.sample, "forward", subject.sample)
    if isinstance(subject.sample, torch.jit.ScriptModule):
        arguments = {a.name: a.has_default_value() for a in forward.schema.arguments[1:]}
    else:
        try:
            parameters = inspect.signature(forward).parameters.values()
        except (TypeError, ValueError):  # a built-in may not tell
            return
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        arguments = {p.name: p.default is not p.empty for p in positional}
    least, most = list(arguments.values()).count(False), len(arguments)
    if not least <= count <= most:
        wanted = f"{least} to {most}" if least < most else most
        raise InputError(
            f"{subject.name} takes {wanted} input{'s' * (most != 1)} ({', '.join(arguments)}), "
            f"not {count}. Give one for each."
        )


def deep_copy(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Torch refuses to copy a computed tensor, such as the one that weight_norm keeps."""
    modules = fn.modules() if isinstance(fn, torch.nn.Module) else ()
    values = [value for module in modules for value in vars(module).values()]
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    return copy.deepcopy(fn, {id(tensor): tensor.detach().clone() for tensor in computed})


def _from_python(file: Path, name: str) -> Subject:
    """The name is a module, a class or function that makes one, or a function of tensors."""
    module = import_file(file, "fuseprof_model")
    own = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, torch.nn.Module)
        or (callable(value) and getattr(value, "__module__", None) == module.__name__)
    }
    if not name:
        names = ", ".join(own) or "none found"
        raise InputError(f"Say which model of {file.name}, as {file.name}:NAME ({names}).")
    if not hasattr(module, name):
        raise unknown(f"name in {file.name}:", name, own)
    found = getattr(module, name)
    if callable(found) and not isinstance(found, torch.nn.Module):
        needed = _required_arguments(found)
        if isinstance(found, type) and needed:
            raise InputError(
                f"{name} needs arguments ({', '.join(needed)}). Add a line such as "
                f"`model = {name}(...)` to {file.name}, and give {file.name}:model."
            )
        found = found if needed else found()
    if not callable(found):
        kind = "a state dict" if isinstance(found, dict) else f"a {type(found).__name__}"
        raise InputError(f"{name} gives {kind}. Name a module, or a function that returns one.")
    return in_memory(found, f"{file.name}:{name}", file=file)


def _required_arguments(fn: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variable]


def _from_archive(file: Path) -> Subject:
    """Told by what is inside, since people end any of them with .pt."""
    members = set()
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = {Path(name).name for name in archive.namelist()}
    if members & {"archive_format", "serialized_exported_program.json"}:
        return _exported(file)
    if "constants.pkl" in members:
        make: Any = partial(torch.jit.load, file)
        note = "In a TorchScript file, eager is the interpreter with its optimisations off."
        return Subject("model", file.name, make("cpu"), make, file, notes=[note])
    saved = None
    with suppress(Exception):
        saved = torch.load(file, "meta", weights_only=True)
    if isinstance(saved, dict) or file.suffix == ".safetensors":
        raise InputError(f"{file.name} is a state dict: weights with no code. {_BRING_CODE}")
    if "data.pkl" in members:
        raise InputError(f"{file.name} is from torch.save, which keeps no code. {_BRING_CODE}")
    raise InputError(
        f"{file.name} is not a whole TorchScript file or exported program. Save it again with "
        "torch.jit.save or torch.export.save, or give FILE.py:NAME."
    )


def _exported(file: Path) -> Subject:
    from torch.export.passes import move_to_device_pass

    logging.getLogger("torch.export").setLevel(logging.ERROR)

    def load() -> Any:
        with file.open("rb") as data:  # by name, torch insists on .pt2
            return torch.export.load(data)

    def make(device: torch.device) -> Any:
        return move_to_device_pass(load(), device).module()

    program = load()
    examples, keywords = program.example_inputs or ((), {})
    if keywords:
        raise InputError(f"{file.name} takes keyword inputs. Export it with positional ones.")
    note = "An exported program keeps the mode, train or eval, that it was exported in."
    return Subject("model", file.name, program.module(), make, file, examples, [note])


def _from_library(source: str) -> Subject:
    """With random weights, so nothing is downloaded."""
    library, _, name = source.rpartition(":")
    known, absent = [], []
    if library and library not in _LIBRARIES:
        raise unknown("library", library, _LIBRARIES)
    for each in [library] if library else _LIBRARIES:
        try:
            package = importlib.import_module(
                "torchvision.models" if each == "torchvision" else each
            )
        except Exception:  # one that was built for another torch raises all sorts
            absent.append(each)
            continue
        known += package.list_models()
        if name in known:
            make = package.create_model if each == "timm" else package.get_model
            note = f"This is {each}'s {name}, with random weights."
            return in_memory(make(name), f"{each}:{name}", notes=[note])
    nearest = str(unknown("model", name, known)).partition(" Choose")[0] if known else ""
    install = f"{' and '.join(absent)} cannot be imported here." * bool(absent)
    raise InputError(" ".join(filter(None, [f"There is no file {source}.", nearest, install])))
