"""Builds the layers that a text describes."""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch

from profiler.errors import InputError, summarise
from profiler.workload.sources.input_text import FLOAT_DTYPES, Input, dtype_name
from profiler.workload.sources.layer_text import LayerCall, parse_layers
from profiler.workload.user_model import UserModel, model_in_memory


def load_layers(text: str, inputs: Sequence[Input]) -> UserModel:
    """Builds one layer, or a Sequential of several, in the dtype that the text or input names."""
    if len(inputs) != 1:
        raise InputError(f"A layer takes one input, not {len(inputs)}. Give one --input SHAPE.")
    if inputs[0].name:
        raise InputError(f"A layer's input has no name. Leave out {inputs[0].name}=.")
    calls = parse_layers(text)
    layers = list(map(_layer, calls))
    module = layers[0] if len(layers) == 1 else torch.nn.Sequential(*layers)
    named = [
        dtype_name(str(call.keywords["dtype"])) for call in calls if call.keywords.get("dtype")
    ]
    if dtype := next((name for name in [*named, inputs[0].dtype] if name in FLOAT_DTYPES), None):
        module.to(getattr(torch, dtype))
    return replace(model_in_memory(module, ", ".join(map(repr, layers))), kind="layer")


def _layer(call: LayerCall) -> torch.nn.Module:
    kind = getattr(torch.nn, call.name)
    keywords = {name: value for name, value in call.keywords.items() if name != "dtype"}
    if keywords.get("bias") is True and "bias" not in inspect.signature(kind).parameters:
        del keywords["bias"]  # Newer versions of torch print it for a normalisation layer.
    try:
        layer: torch.nn.Module = kind(*call.args, **keywords)
    except Exception as error:
        raise InputError(f"Cannot make this {call.name}: {summarise(error)}.") from None
    return layer
