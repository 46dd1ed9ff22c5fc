"""Makes the general kernel compute a layer, through a custom op that takes an input of any size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from math import gcd, prod
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import stream_if_current
from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.custom_ops import custom_op
from profiler.tuning.kernels.epilogue import activation_constants, activation_name
from profiler.tuning.kernels.general import fuseprof_general_convolution as kernel
from profiler.tuning.kernels.geometry import power_of_two
from profiler.tuning.kernels.launch import (
    GEOMETRY_SCHEMA,
    MAX_KERNEL_ELEMENTS,
    MIN_DOT_SIZE,
    dense_strides,
    dot_precision,
    op_geometry,
    require_kernel_dtype,
)
from profiler.tuning.layer import Layer, restride
from profiler.tuning.rewrite import require

_SCHEMA = f"(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, {GEOMETRY_SCHEMA}"
_TILE_WIDTH, _MAX_STAGES = 16, 4
_SPARE_SHARED_BYTES = 16 << 10
_VECTOR_BYTES = 16  # A descriptor's address and strides must be multiples of this.


@dataclass(frozen=True)
class GeneralLaunch:
    """What is the same in every launch for one layer. The op takes it as JSON."""

    constants: dict[str, Any]
    output_padding: Sequence[int]
    has_descriptor: bool

    @cached_property
    def binaries(self) -> dict[Any, tuple[Any, list[Any]]]:
        """What Triton has compiled, each with its constexpr arguments in order."""
        return {}

    @cached_property
    def _axes(self) -> list[tuple[int, ...]]:
        names = "TAPS", "STRIDE", "PADDING", "DILATION", "PHASES"
        return [tuple(self.constants[f"{name}_{axis}"] for name in names) for axis in "DHW"]

    def output_shape(self, x: Tensor) -> list[int]:
        """Returns the result's shape. Its sizes may be a compiler's symbols."""
        shape = [x.size(0), self.constants["GROUPS"] * self.constants["OUT_CHANNELS"]]
        axes = zip(x.shape[2:], self._axes[2 - x.dim() :], self.output_padding, strict=True)
        for size, (taps, stride, padding, dilation, phases), extra in axes:
            reach = dilation * (taps - 1) - 2 * padding
            if self.constants["TRANSPOSED"]:
                shape.append((size - 1) * phases + reach + extra + 1)
            else:
                shape.append((size - reach - 1) // stride + 1)
        return shape

    def sizes_and_programs(self, x: Tensor, y: Tensor) -> tuple[list[int], int]:
        """Returns the kernel's arguments for these tensors' sizes, and the size of its grid."""
        constants, missing = self.constants, [1] * (5 - x.dim())
        batch, outputs = x.size(0), [*missing, *y.shape[2:]]
        phases = [axis[-1] for axis in self._axes]
        planes, rows, columns = map(_blocks, outputs, phases)
        down, across = constants["BLOCK_H"], constants["BLOCK_W"]
        if self.has_descriptor:
            blocks = batch * planes * _blocks(rows, down) * _blocks(columns, across)
        else:
            blocks = _blocks(batch * planes * rows * columns, down * across)
        blocks *= prod(phases) * constants["GROUPS"]
        blocks *= _blocks(constants["OUT_CHANNELS"], constants["BLOCK_N"])
        return [batch, *missing, *x.shape[2:], *outputs], blocks

    def descriptor(self, x: Tensor) -> Any:
        """Describes the input as batch, depth, height, width and channels, if that is wanted."""
        if not self.has_descriptor:
            return None
        shape = [x.size(0), *[1] * (5 - x.dim()), *x.shape[2:], x.size(1)]
        block = [1, 1, *(self.constants[f"BLOCK_{it}"] for it in "HWK")]
        return _descriptor_class()(x, shape, dense_strides(shape, channels_last=False), block)


@dataclass(frozen=True, eq=False)
class GeneralCall:
    """The `compute` of a layer that runs the general kernel."""

    op: Any
    op_arguments: tuple[Any, ...]  # These follow the tensors.
    has_bias: bool
    has_residual: bool

    @property
    def launch(self) -> GeneralLaunch:
        """What its launches share."""
        return _parse(self.op_arguments[-1])

    def __call__(self, layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
        """Computes the whole layer."""
        if torch.compiler.is_exporting():
            return _exported(self.launch, x, layer.weight, layer.bias, residual)
        y: Tensor = self.op(x, layer.weight, layer.bias, residual, *self.op_arguments)
        return y

    def compile(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles the kernel for a card. Triton takes a dtype in the place of a tensor."""
        constants = self.launch.constants
        x = torch.empty(
            1, constants["GROUPS"] * constants["CHANNELS"], 1, dtype=dtype, device=device
        )
        pointers = (
            dtype,
            dtype,
            dtype if self.has_bias else None,
            dtype if self.has_residual else None,
        )
        with torch.cuda.device(device):
            kernel.warmup(
                *pointers, dtype, self.launch.descriptor(x), *[1] * 7, grid=(1,), **constants
            )


def can_use_descriptor(layer: Layer) -> bool:
    """Returns whether the card can copy this layer's tiles by itself."""
    channels, size = layer.input_shape[1], layer.weight.itemsize
    is_aligned = channels * size % _VECTOR_BYTES == 0
    # Past the end of a group lie the next one's channels, and not zeros.
    is_whole = layer.groups == 1 or channels // layer.groups % _channel_step(layer) == 0
    is_dense = layer.transposed or max(layer.stride[-2:]) == 1
    return is_aligned and is_whole and is_dense and card_of(layer.weight.device).has_descriptors


def as_general_product(layer: Layer, pixels: int, channels: int, with_descriptor: bool) -> Layer:
    """Returns the layer as computed by the kernel, in blocks of so many pixels and channels."""
    require_kernel_dtype(layer)
    require(layer.weight.numel() <= MAX_KERNEL_ELEMENTS, "a weight that 32 bits can index")
    with_descriptor &= can_use_descriptor(layer) and not torch.compiler.is_exporting()
    step, is_row = _channel_step(layer), len(layer.stride) == 1 or layer.input_shape[-2] == 1
    stage_bytes = (pixels + channels) * step * layer.weight.itemsize
    room = card_of(layer.weight.device).shared_bytes - _SPARE_SHARED_BYTES
    width = pixels if is_row else _TILE_WIDTH
    constants = {
        "GROUPS": layer.groups,
        "CHANNELS": layer.input_shape[1] // layer.groups,
        "OUT_CHANNELS": layer.output_shape[1] // layer.groups,
        "TRANSPOSED": layer.transposed,
        **_axis_constants(layer),
        "BLOCK_H": pixels // width,
        "BLOCK_W": width,
        "BLOCK_N": channels,
        "BLOCK_K": step,
        "PRECISION": dot_precision(),
        **activation_constants(layer),
        "num_warps": 8 if pixels * channels >= 128 * 128 else 4,
        "num_stages": min(room // stage_bytes, _MAX_STAGES),
    }
    text = json.dumps([constants, [*layer.output_padding], with_descriptor])
    fused = ["add" if layer.has_residual else "", activation_name(layer)]
    op = custom_op("_".join(["general_convolution", *filter(None, fused)]), _SCHEMA, _run, _empty)
    call = GeneralCall(op, (*op_geometry(layer), text), layer.bias is not None, layer.has_residual)
    bias = None if layer.bias is None else layer.bias.contiguous()
    return replace(layer, weight=_with_channels_last(layer.weight), bias=bias, compute=call)


def launch_general_into(
    y: Tensor, launch: GeneralLaunch, x: Tensor, weight: Tensor, *others: Tensor | None
) -> None:
    """Fills `y`. `others` are the bias and the residual. All must have their channels last."""
    tensors, device = (x, weight, *others, y), x.get_device()
    sizes, programs = launch.sizes_and_programs(x, y)
    if launch.has_descriptor and x.data_ptr() % _VECTOR_BYTES:
        x = x.clone()
    arguments = *tensors, launch.descriptor(x), *sizes
    # Triton compiles for each pointer's type, and for whether it is aligned.
    key = device, *[it is None or (it.dtype, it.data_ptr() % _VECTOR_BYTES) for it in tensors]
    if (found := launch.binaries.get(key)) and (stream := stream_if_current(device)) is not None:
        binary, constexprs = found
        binary[programs, 1, 1](*arguments, *constexprs, stream=stream)
        return
    with torch.cuda.device(device):
        binary = kernel[(programs,)](*arguments, **launch.constants)
    if binary is not None:  # Triton's interpreter compiles nothing.
        names = kernel.arg_names[len(arguments) :]
        launch.binaries[key] = binary, [launch.constants[name] for name in names]


def _run(x: Tensor, weight: Tensor, bias: Any, residual: Any, *geometry: Any) -> Tensor:
    constants = (launch := _parse(geometry[-1])).constants
    shape = launch.output_shape(x)
    fits = x.size(1) == constants["GROUPS"] * constants["CHANNELS"] and x.dtype == weight.dtype
    if not fits or [*weight.shape] != geometry[0] or min(shape[2:]) < 1:
        torch.convolution(x, weight, bias, *geometry[1:-1])  # This says what is wrong.
        raise ValueError("a generated kernel was given other operands than it was built for")
    if residual is not None and [*residual.shape] != shape:
        raise ValueError("a generated kernel was given other operands than it was built for")
    y = x.new_empty_strided(shape, dense_strides(shape, channels_last=True))
    if max(x.numel(), y.numel()) > MAX_KERNEL_ELEMENTS:  # A fused layer's size is never so large.
        return y.copy_(torch.convolution(x, weight, bias, *geometry[1:-1]))
    if y.numel():
        residual = None if residual is None else restride(residual, y.stride())
        operands = _with_channels_last(x), _with_channels_last(weight), bias, residual
        launch_general_into(y, launch, *operands)
    return y


def _empty(x: Tensor, *arguments: Any) -> Tensor:
    shape = _parse(arguments[-1]).output_shape(x)
    return x.new_empty_strided(shape, dense_strides(shape, channels_last=True))


def _exported(launch: GeneralLaunch, x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
    """A package holds the kernel itself, since it runs where our op is not defined."""
    shape = launch.output_shape(x)
    y = x.new_empty_strided(shape, dense_strides(shape, channels_last=True))
    sizes, programs = launch.sizes_and_programs(x, y)
    residual = None if residual is None else _with_channels_last(residual)
    arguments = _with_channels_last(x), weight, bias, residual, y, None, *sizes
    torch.library.wrap_triton(kernel)[(programs,)](*arguments, **launch.constants)
    return y


def _axis_constants(layer: Layer) -> dict[str, int]:
    axes = [*zip(layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation, strict=True)]
    constants: dict[str, int] = {}
    for name, axis in zip("DHW", [(1, 1, 0, 1)] * (3 - len(axes)) + axes, strict=True):
        taps, stride, padding, dilation = axis
        stride, phases = (1, stride) if layer.transposed else (stride, 1)
        values = {"TAPS": taps, "STRIDE": stride, "PADDING": padding, "DILATION": dilation}
        values |= {"PHASES": phases, "TAP_STEP": phases // gcd(phases, dilation)}
        constants |= {f"{key}_{name}": value for key, value in values.items()}
    return constants


def _channel_step(layer: Layer) -> int:
    """Returns how many input channels one product takes. Shorter steps waste less at the end."""
    channels = layer.input_shape[1] // layer.groups
    step = min(max(power_of_two(channels), MIN_DOT_SIZE), 128 // layer.weight.itemsize)
    steps = [it for it in (step, step // 2, step // 4) if it >= MIN_DOT_SIZE]
    return min(steps, key=lambda it: _blocks(channels, it) * (it + MIN_DOT_SIZE // 2))


def _with_channels_last(x: Tensor) -> Tensor:
    if type(x) in (Tensor, torch.nn.Parameter):  # This takes the host less time.
        return restride(x, tuple(dense_strides(x.shape, channels_last=True)))
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


@cache
def _descriptor_class() -> Any:
    return import_module("triton.tools.tensor_descriptor").TensorDescriptor


@cache
def _parse(text: str) -> GeneralLaunch:
    return GeneralLaunch(*json.loads(text))
