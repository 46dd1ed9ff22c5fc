"""Turns a user's layer or model into a scenario, so that it is measured like any other."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch

from profiler.errors import InputError
from profiler.torch_compat import (
    autocast_traced_convolutions,
    jit_constants,
    map_tensors,
    retype_jit_constants,
)
from profiler.workload.building import is_channels_last, module_tensors, name_of_dtype, tensors_in
from profiler.workload.copying import copy_inputs
from profiler.workload.keywords import join_inputs
from profiler.workload.lazy import materialise
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.method_call import MethodCall
from profiler.workload.parameters import parameters
from profiler.workload.scenario import Scenario, Workload
from profiler.workload.sources.input_text import FLOAT_DTYPES, Input
from profiler.workload.user_model import UserModel

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PARAMETER_TYPES: dict[str, Any] = {
    "dtype": Literal["float32", "float16", "bfloat16", "float64"],
    "autocast": Literal["off", "float16", "bfloat16"],
    "layout": Literal["contiguous", "channels_last"],
    "pass_": Literal["forward", "forward_backward"],
}


def model_scenario(model: UserModel, inputs: Sequence[Input]) -> LoadedScenario:
    """Makes a scenario whose parameters are the dtype, autocast, the layout and the pass.

    With no `inputs`, the model is called with copies of its example inputs.
    """
    examples = [] if inputs else tensors_in(model.example_inputs)
    existing = [*_weights(model.original), *model.captured_tensors, *examples]
    own_dtype = _default_dtype(existing, inputs)
    own_layout = "channels_last" if any(map(is_channels_last, existing)) else "contiguous"

    shapes = [it.shape for it in inputs] or [it.shape for it in examples]
    own_batch = next((shape[0] for shape in shapes if shape), None)

    def build(params: Any, device: torch.device, batch: int | None = None) -> Workload:
        def is_batch(shape: Sequence[int]) -> bool:
            return bool(batch and shape and shape[0] == own_batch)

        fn, dtype = model.copy_to(device), getattr(torch, params.dtype)
        resized = (
            dataclasses.replace(it, shape=(batch or 0, *it.shape[1:])) if is_batch(it.shape) else it
            for it in inputs
        )
        drawn = [random_input(each, dtype, device) for each in resized]
        given = model.example_inputs
        if batch:
            given = map_tensors(lambda it: it[:batch] if is_batch(it.shape) else it, given)
        # Examples from a file move to the device. A caller's own inputs stay where they are.
        arguments = as_arguments(fn, inputs, drawn) or copy_inputs(
            given, device if model.file else None
        )
        tensors = tensors_in(arguments)
        if params.layout != own_layout and not any(t.dim() in _CHANNELS_LAST for t in tensors):
            raise InputError("a layout is for inputs with 4 or 5 sizes; leave out --layout")
        if params.dtype != own_dtype:
            _convert_dtype(_weights(fn) + ([] if drawn else tensors), dtype)
        materialise(Workload(fn, arguments), dtype, model.file)
        weights = _weights(fn)
        _convert_layout(drawn if params.layout == own_layout else weights + tensors, params.layout)
        training = params.pass_ != "forward"
        # A layer's input gets a gradient, as it does inside a network. A model's gets one only
        # if there would otherwise be no backward pass.
        trainable = any(t.requires_grad for t in [*weights, *model.captured_tensors, *tensors])
        if training and (model.kind == "layer" or not trainable):
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point())
        autocast = None if params.autocast == "off" else getattr(torch, params.autocast)
        if isinstance(fn, torch.jit.ScriptModule):
            retype_jit_constants(fn)
            if autocast:
                autocast_traced_convolutions(fn, device.type, autocast)
        return Workload(fn, arguments, pass_=params.pass_ if training else None, autocast=autocast)

    defaults = {
        model.kind: model.name,
        "input": " ".join(map(str, inputs or map(_describe_example, examples))),
        "dtype": own_dtype,
        "autocast": "off",
        "layout": own_layout,
        "pass_": "forward",
    }
    fields = [
        (name, _PARAMETER_TYPES.get(name, str), dataclasses.field(default=default))
        for name, default in defaults.items()
    ]
    scenario = Scenario(params=dataclasses.make_dataclass("Params", fields), build=build)
    return LoadedScenario(
        scenario,
        parameters(scenario),
        model.file,
        is_user_model=True,
        notes=model.notes,
        batch=own_batch,
        at_batch=lambda batch: dataclasses.replace(scenario, build=partial(build, batch=batch)),
    )


def as_arguments(fn: object, inputs: Sequence[Input], values: Sequence[Any]) -> tuple[Any, ...]:
    """Arranges a value for each input as `fn` takes them. TorchScript needs them positional."""
    named = {it.name: value for it, value in zip(inputs, values, strict=True) if it.name}
    called = getattr(fn.model, fn.method) if isinstance(fn, MethodCall) else fn
    return join_inputs(called, values[: len(values) - len(named)], named)


def _weights(fn: object) -> list[torch.Tensor]:
    """Returns a module's parameters and buffers, and the constants that freezing made of them."""
    constants = jit_constants(fn) if isinstance(fn, torch.jit.ScriptModule) else []
    return [*module_tensors(fn), *constants]


def _default_dtype(existing: list[torch.Tensor], inputs: Sequence[Input]) -> str:
    dtypes = [name_of_dtype(tensor.dtype) for tensor in existing]
    # An input that names no dtype takes the default, so it must not inherit another input's.
    if all(each.dtype for each in inputs):
        dtypes += [each.dtype or "" for each in inputs]
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), "float32")


def _describe_example(tensor: torch.Tensor) -> Input:
    dtype = None if tensor.is_floating_point() else name_of_dtype(tensor.dtype)
    return Input(tuple(tensor.shape), dtype)


def random_input(input: Input, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Draws the tensor that `input` describes. It has `dtype` unless it names its own."""
    dtype = getattr(torch, input.dtype) if input.dtype else dtype
    if dtype.is_floating_point:
        return torch.randn(input.shape, dtype=dtype, device=device)
    return torch.randint(input.limit, input.shape, dtype=dtype, device=device)


def _convert_dtype(tensors: list[torch.Tensor], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def _convert_layout(tensors: list[torch.Tensor], layout: str) -> None:
    for tensor in tensors:
        if channels_last := _CHANNELS_LAST.get(tensor.dim()):
            wanted = channels_last if layout == "channels_last" else torch.contiguous_format
            tensor.data = torch.empty_like(tensor.data, memory_format=wanted).copy_(tensor.data)
