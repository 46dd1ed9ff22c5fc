"""Launches the general kernel, through a custom op that takes an input of any size."""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.torch_compat.packages import require_in_package
from profiler.tuning.kernels.channel_sums import empty_sums, example_sums
from profiler.tuning.kernels.custom_ops import custom_op
from profiler.tuning.kernels.epilogue import fused_op_name
from profiler.tuning.kernels.general import SIZES
from profiler.tuning.kernels.general import fuseprof_general_convolution as kernel
from profiler.tuning.kernels.geometry import blocks_of
from profiler.tuning.kernels.launch import (
    MAX_KERNEL_ELEMENTS,
    Launcher,
    dense_strides,
    op_geometry,
    op_result,
    op_schema_of,
    start_in_export,
    with_tuples,
)
from profiler.tuning.layer import Layer, to_channels_last

VECTOR_BYTES = 16  # A descriptor's address and strides must be multiples of this.

_RECENT_SHAPES = 4
_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual"


class Extent(NamedTuple):
    """The sizes of one launch, which follow from its input's shape. They may be symbols."""

    output_shape: list[int]
    output_strides: list[int]
    sizes: list[int]  # These are the kernel's arguments.
    # The output is cut into this many parts, one for each phase of each block of pixels.
    parts: int
    programs: int


@dataclass(frozen=True)
class GeneralLaunch(Launcher):
    """What is the same in every launch for one layer. The op takes it as JSON."""

    constants: dict[str, Any]
    # For each axis, the output's size is (the input's × the first + the second) // the third.
    growth: Sequence[Sequence[int]]
    has_descriptor: bool
    is_upright: bool  # The layer's width is the kernel's height, so that ROWS runs along it.
    has_sums: bool = False

    @cached_property
    def part_channels(self) -> list[int]:
        """The channels of each part of the input. Most inputs are one part."""
        ends = self.constants["PART_STARTS"] or [prod(self._of("GROUPS", "CHANNELS"))]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def tile_shape(self) -> list[int]:
        """The block that a descriptor copies."""
        return [1, 1, 1, *self._of("BLOCK_M", "BLOCK_K")]

    @cached_property
    def recent_extent(self) -> Callable[[torch.Size], Extent]:
        """`extent`, which remembers the last few shapes, since launches often repeat them."""
        return lru_cache(_RECENT_SHAPES)(self.extent)

    def _of(self, *names: str) -> list[int]:
        return [self.constants[name] for name in names]

    def in_three_axes(self, sizes: Sequence[Any], missing: Any = 1) -> list[Any]:
        """Returns the kernel's depth, height and width, given a value for each axis of a layer."""
        return [missing, missing, *sizes, *[missing] * self.is_upright][-3:]

    def extent(self, input_shape: Sequence[int]) -> Extent:
        """Works out the sizes and the grid for an input, or for its first part."""
        (batch, _, *sizes), constants = input_shape, self.constants
        outputs = [(size * a + b) // c for size, (a, b, c) in zip(sizes, self.growth, strict=True)]
        groups, channels, factor = self._of("GROUPS", "OUT_CHANNELS", "SHUFFLE")
        shape = [batch, groups * channels // factor**2, *[size * factor for size in outputs]]
        depth, height, width = outputs = self.in_three_axes(outputs)
        phases = self._of("PHASES_D", "PHASES_H", "PHASES_W")
        apart = constants["DILATION_H"] if constants["ROWS"] > 1 else 1
        rows = blocks_of(height, phases[1] * constants["ROWS"] * apart) * apart
        rows, columns = blocks_of(depth, phases[0]) * rows, blocks_of(width, phases[2])
        if self.has_descriptor:
            blocks = batch * rows * blocks_of(columns, constants["BLOCK_M"])
        elif self.has_sums:
            blocks = batch * blocks_of(rows * columns, constants["BLOCK_M"])
        else:
            blocks = blocks_of(batch * rows * columns, constants["BLOCK_M"])
        parts = blocks * prod(phases)
        programs = parts * groups * blocks_of(channels, constants["BLOCK_N"])
        arguments = [batch, *self.in_three_axes(sizes), *outputs]
        return Extent(shape, dense_strides(shape, True), arguments, parts, programs)

    def empty_outputs(self, x: Tensor, extent: Extent) -> tuple[Tensor, Tensor | None]:
        """Allocates the output, and its sums if the kernel stores any."""
        y = x.new_empty_strided(extent.output_shape, extent.output_strides)
        return y, empty_sums(y, extent.parts) if self.has_sums else None

    def descriptor(self, x: Tensor) -> Any:
        """Describes the input as batch, depth, height, width and channels, if that is wanted."""
        if not self.has_descriptor:
            return None
        batch, channels, *sizes = x.shape
        depth, height, width = self.in_three_axes(sizes)
        plane = height * (row := width * channels)
        shape = [batch, depth, height, width, channels]
        strides = [depth * plane, plane, row, channels, 1]
        return _descriptor_class()(x, shape, strides, self.tile_shape)

    def laid_out(self, weight: Tensor) -> Tensor:
        """Returns the weight with the channels that a program reads together last in memory."""
        if self.constants["DEPTHWISE"]:
            return to_channels_last(weight.transpose(0, 1)).transpose(0, 1)
        return to_channels_last(weight)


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

    def __call__(self, layer: Layer, x: Any, residual: Tensor | None) -> Any:
        """Computes the whole layer. `x` lists the parts of an input that has several."""
        if torch.compiler.is_exporting():
            return _exported(self.launch, x, layer.weight, layer.bias, residual)
        inputs = ([*x[1:]], x[0]) if self.launch.constants["PART_STARTS"] else (x,)
        return self.op(*inputs, layer.weight, layer.bias, residual, *self.op_arguments)

    def computing(self, layer: Layer) -> Layer:
        """Returns a layer like the one that this was made for, as computed by it."""
        bias = None if layer.bias is None else layer.bias.contiguous()
        return replace(layer, weight=self.launch.laid_out(layer.weight), bias=bias, compute=self)

    def compile(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles the kernel for a card. Triton takes a dtype in the place of a tensor."""
        launch = self.launch
        x, *parts = (torch.empty(1, n, 1, dtype=dtype, device=device) for n in launch.part_channels)
        others = [dtype if has else None for has in (True, self.has_bias, self.has_residual, True)]
        arguments = dtype, *others, launch.descriptor(x), tuple(parts) or None, *[1] * len(SIZES)
        sums = example_sums(device) if launch.has_sums else None
        with torch.cuda.device(device):
            kernel.warmup(*arguments, grid=(1,), **launch.constants, sums_ptr=sums)


def with_launch(layer: Layer, launch: GeneralLaunch) -> Layer:
    """Returns the layer as computed by these launches."""
    if launch.constants["PART_STARTS"]:
        schema = op_schema_of(f"Tensor[] later_parts, {_OPERANDS}", layer.has_sums)
        op = custom_op(fused_op_name("joined_convolution", layer), schema, _run, _empty_result)
    else:
        schema = op_schema_of(_OPERANDS, layer.has_sums)
        run, fake = partial(_run, ()), partial(_empty_result, ())
        op = custom_op(fused_op_name("general_convolution", layer), schema, run, fake)
    arguments = *op_geometry(layer), json.dumps(astuple(replace(launch, has_sums=layer.has_sums)))
    return GeneralCall(op, arguments, layer.bias is not None, layer.has_residual).computing(layer)


def launch_general_into(
    y: Tensor,
    launch: GeneralLaunch,
    extent: Extent,
    parts: Sequence[Tensor],
    *others: Any,
    sums: Tensor | None = None,
) -> None:
    """Fills `y` and `sums`. `others` are the weight, the bias and the residual, all laid out."""
    x, *later_parts = parts
    if y.numel() > MAX_KERNEL_ELEMENTS or sum(map(Tensor.numel, parts)) > MAX_KERNEL_ELEMENTS:
        assert sums is None  # `fuse_statistics` refuses a layer this large.
        constants = launch.constants | {"IS_HUGE": True}
        launch = replace(launch, constants=constants, has_descriptor=False)
        extent = launch.extent(x.shape)
    elif launch.has_descriptor and x.data_ptr() % VECTOR_BYTES:
        x = x.clone()
    arguments = x, *others, y, launch.descriptor(x), tuple(later_parts) or None, *extent.sizes
    launch.start(kernel, extent.programs, (x, *others, y, *later_parts), arguments, sums)


def _run(
    later_parts: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Any, residual: Any, *rest: Any
) -> Any:
    """Computes the op. At batch 1, a model spends much of its time in this function."""
    launch, shape, dtype = _parse(rest[-1]), x.shape, weight.dtype
    extent = launch.recent_extent(shape)
    fits = shape[1] == launch.part_channels[0] and x.dtype == dtype and [*weight.shape] == rest[0]
    parts = [to_channels_last(x)]
    if launch.constants["PART_STARTS"]:
        parts += map(to_channels_last, later_parts)
        wanted = [((shape[0], channels, *shape[2:]), dtype) for channels in launch.part_channels]
        fits &= [(it.shape, it.dtype) for it in parts] == wanted
    if residual is not None:
        fits &= [*(residual := to_channels_last(residual)).shape] == extent.output_shape
    if not fits or min(extent.output_shape[2:]) < 1:
        torch.convolution(torch.cat(parts, 1), weight, bias, *rest[1:-1])  # It says what is wrong.
        raise ValueError("a generated kernel was given other operands than it was built for")
    (y, sums), weight = launch.empty_outputs(x, extent), launch.laid_out(weight)
    if extent.programs:
        launch_general_into(y, launch, extent, parts, weight, bias, residual, sums=sums)
    return op_result(y, sums)


def _empty_result(later_parts: Sequence[Tensor], x: Tensor, *arguments: Any) -> Any:
    launch = _parse(arguments[-1])
    return op_result(*launch.empty_outputs(x, launch.extent(x.shape)))


def _exported(launch: GeneralLaunch, x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Any:
    """A package holds the kernel itself, since it runs where our op is not defined.

    An export cannot trace a tensor descriptor, so the kernel does without.
    """
    extent = replace(launch, has_descriptor=False).extent(x.shape)
    y, sums = launch.empty_outputs(x, extent)
    for it in (x, y):
        require_in_package(it.numel() <= MAX_KERNEL_ELEMENTS)
    residual = None if residual is None else to_channels_last(residual)
    arguments = to_channels_last(x), launch.laid_out(weight), bias, residual, y, None, None
    start_in_export(kernel, extent.programs, (*arguments, *extent.sizes), launch.constants, sums)
    return op_result(y, sums)


@cache
def _descriptor_class() -> Any:
    return import_module("triton.tools.tensor_descriptor").TensorDescriptor


@cache
def _parse(text: str) -> GeneralLaunch:
    return GeneralLaunch(*json.loads(text, object_hook=with_tuples))
