"""Picks the source for the text that names a model, and loads the model from it."""

from collections.abc import Sequence
from dataclasses import replace

from profiler.errors import InputError, summarise, unknown, unknown_with_hint
from profiler.workload.building import is_out_of_memory
from profiler.workload.method_call import calling_method, method_of
from profiler.workload.sources import timm_model, torchvision_model
from profiler.workload.sources.hub_files import PREFIX
from profiler.workload.sources.hub_model import load_hub_model
from profiler.workload.sources.input_text import Input
from profiler.workload.sources.model_archive import load_archive
from profiler.workload.sources.model_file import load_python_model
from profiler.workload.sources.model_name import split_arguments, split_source
from profiler.workload.user_model import (
    UserModel,
    check_input_count,
    check_inputs,
    input_names,
    model_in_memory,
)

_LIBRARIES = {
    "torchvision": (torchvision_model.list_models, torchvision_model.create_model),
    "timm": (timm_model.list_models, timm_model.create_model),
}


def load_model(source: str, inputs: Sequence[Input], method: str = "") -> UserModel:
    """Loads the model that `source` names, and checks that its method takes these inputs."""
    file, name = (None, source) if source.startswith(PREFIX) else split_source(source)
    try:
        if source.startswith(PREFIX):
            model = load_hub_model(source)
        elif file is None:
            model = _from_library(name)
        elif file.suffix == ".py":
            model = load_python_model(file, name)
        else:
            model = load_archive(file)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        shown = file.name if file else name
        if is_out_of_memory(error):
            raise InputError(f"{shown} does not fit in memory. Try a part of it.") from None
        raise InputError(f"Cannot load {shown}: {summarise(error, file)}.") from None
    called = model
    if method not in ("", "forward"):
        bound = method_of(model, method)
        model = replace(calling_method(model, method), example_inputs=(), usual_inputs=())
        called = replace(model, original=bound)
    if inputs := inputs or model.usual_inputs:
        check_inputs(called, inputs)
    elif model.example_inputs:
        check_input_count(called, len(model.example_inputs))
    else:
        example = "such as --input 1x3x224x224"
        if (names := input_names(called))[1:]:
            example = f"as --input NAME=SHAPE. Their names are {', '.join(names)}"
        raise InputError(f"{model.name} needs its inputs, {example}.")
    return model


def _from_library(text: str) -> UserModel:
    """Looks in the library that `source` names, or else in each library in turn."""
    source, arguments = split_arguments(text)
    positional, keywords = arguments or ([], {})
    if positional:
        raise InputError(f"{source} takes its arguments by name, such as num_classes=10.")
    wanted, _, name = source.rpartition(":")
    if wanted and wanted not in _LIBRARIES:
        raise unknown("library", wanted, _LIBRARIES)
    known, missing = [], []
    for library in [wanted] if wanted else _LIBRARIES:
        list_models, create_model = _LIBRARIES[library]
        try:
            known += list_models()
        except Exception:  # A library that was built for another torch can raise anything.
            missing.append(library)
            continue
        if name in known:
            note = f"This is {library}'s {name}, with random weights."
            shown = f"{library}:{name}{text[len(source) :]}"
            return model_in_memory(create_model(name, **keywords), shown, notes=[note])
    sentences = [f"There is no file {source}."]
    if known:
        sentences.append(unknown_with_hint("model", name, known))
    if missing:
        sentences.append(f"{' and '.join(missing)} cannot be imported here.")
    raise InputError(" ".join(sentences))
