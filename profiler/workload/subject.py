"""A user's own layer or model, dressed as a scenario so that it is measured like one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from profiler.errors import InputError
from profiler.runs.records import Value
from profiler.workload.building import tensors_in
from profiler.workload.input_text import FLOAT_DTYPES, Input
from profiler.workload.loading import Loaded, dress
from profiler.workload.scenario import Scenario, Workload

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHOICES: dict[str, Any] = {
    "dtype": Literal["float32", "float16", "bfloat16", "float64"],
    "autocast": Literal["off", "float16", "bfloat16"],
    "layout": Literal["contiguous", "channels_last"],
    "pass_": Literal["forward", "forward_backward"],
}


@dataclass(frozen=True)
class Subject:
    kind: Literal["layer", "model"]
    name: str
    sample: Callable[..., Any]  # only looked at
    make: Callable[[torch.device], Callable[..., Any]]  # a fresh copy
    file: Path | None = None
    examples: Sequence[Any] = ()  # inputs that came with it
    notes: list[str] = field(default_factory=list)
    outside: Sequence[torch.Tensor] = ()  # what a function finds by name


def load_subject(subject: Subject, inputs: Sequence[Input]) -> Loaded:
    """With no `inputs`, it is called with copies of its examples."""
    weights = [*_weights(subject.sample), *subject.outside]
    given = [] if inputs else tensors_in(subject.examples)
    dtypes = [_name(tensor.dtype) for tensor in weights + given]
    if all(each.dtype for each in inputs):  # or one input's dtype would pass to the others
        dtypes += [each.dtype or "" for each in inputs]
    own_dtype = next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), FLOAT_DTYPES[0])
    own_layout = "channels_last" if any(map(_is_channels_last, weights + given)) else "contiguous"
    shapes = inputs or [
        Input(tuple(t.shape), None if t.is_floating_point() else _name(t.dtype)) for t in given
    ]

    def build(p: Any, device: torch.device) -> Workload:
        fn, dtype = subject.make(device), getattr(torch, p.dtype)
        place = device if subject.file else None  # a caller's own inputs stay where they are
        drawn = [_draw(each, dtype, device) for each in inputs]
        arguments = drawn or copied(subject.examples, place)
        tensors = tensors_in(arguments)
        if p.layout != own_layout and not any(t.dim() in _CHANNELS_LAST for t in tensors):
            raise InputError("a layout is for inputs with 4 or 5 sizes; leave out --layout")
        for tensor in _weights(fn) + ([] if drawn else tensors) if p.dtype != own_dtype else ():
            tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data
        for tensor in _weights(fn) + tensors if p.layout != own_layout else drawn:
            tensor.data = _laid_out(tensor.data, p.layout)
        training = p.pass_ != "forward"
        # A layer's input has a gradient, as it does inside a network. A model's has none.
        trained = any(t.requires_grad for t in [*_weights(fn), *subject.outside, *tensors])
        if training and (subject.kind == "layer" or not trained):
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point())
        autocast = None if p.autocast == "off" else getattr(torch, p.autocast)
        return Workload(fn, arguments, pass_=p.pass_ if training else None, autocast=autocast)

    defaults: Mapping[str, Value] = {
        subject.kind: subject.name,
        "input": " ".join(map(str, shapes)),
        "dtype": own_dtype,
        "autocast": "off",
        "layout": own_layout,
        "pass_": "forward",
    }
    fields = [(name, _CHOICES.get(name, str), field(default=v)) for name, v in defaults.items()]
    scenario = Scenario(params=dataclasses.make_dataclass("Params", fields), build=build)
    return dataclasses.replace(dress(scenario, subject.file), brought=True, notes=subject.notes)


def copied(value: Any, device: torch.device | None = None) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        """With its strides, since a slice or a transpose can take another kernel."""
        tensor, wants_gradient = tensor.detach(), tensor.requires_grad
        if 0 in tensor.stride() or (device and device != tensor.device):
            return tensor.to(device or tensor.device, copy=True).requires_grad_(wants_gradient)
        twin = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return twin.copy_(tensor).requires_grad_(wants_gradient)

    return torch.utils._pytree.tree_map_only(torch.Tensor, copy, value)


def _draw(input: Input, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, input.dtype) if input.dtype else dtype
    if dtype.is_floating_point:
        return torch.randn(input.shape, dtype=dtype, device=device)
    return torch.randint(input.below, input.shape, dtype=dtype, device=device)


def _weights(fn: Callable[..., Any]) -> list[torch.Tensor]:
    return [*fn.parameters(), *fn.buffers()] if isinstance(fn, torch.nn.Module) else []


def _laid_out(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if tensor.dim() not in _CHANNELS_LAST:
        return tensor
    wanted = _CHANNELS_LAST[tensor.dim()] if layout == "channels_last" else torch.contiguous_format
    return torch.empty_like(tensor, memory_format=wanted).copy_(tensor)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    layout = _CHANNELS_LAST.get(tensor.dim())
    return bool(
        layout and tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
