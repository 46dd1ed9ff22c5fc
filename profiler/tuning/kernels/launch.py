"""Makes a kernel compute a layer, through a custom op.

Inductor can call a custom op from a compiled plan, and a trace records the op's arguments, from
which fuseprof's tables read the convolution.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import convolutions_allow_tf32, stream_if_current
from profiler.tuning.kernels.channel_sums import empty_sums, example_sums
from profiler.tuning.kernels.custom_ops import custom_op
from profiler.tuning.kernels.epilogue import epilogue_constants, fused_op_name
from profiler.tuning.layer import Layer, restride
from profiler.tuning.rewrite import require

# The kernels index in 32 bits, and count up to twice as many lanes as the output has elements.
MAX_KERNEL_ELEMENTS = 2**30 - 2**20

MIN_DOT_SIZE = 16
MAX_FEW_OUTPUTS = 64  # With so few output channels, cuDNN leaves the tensor cores partly idle.

# Every op's arguments end with `op_geometry`, and with its `Launch`.
_GEOMETRY = (
    "int[] weight_sizes, int[] stride, int[] padding, int[] dilation, bool transposed, "
    "int[] output_padding, int groups, str launch"
)
_OPERANDS = "Tensor x, Tensor packed, Tensor bias, Tensor? residual"


class Launcher:
    """Starts a kernel with the same constants, again and again."""

    constants: dict[str, Any]  # These are the kernel's constexpr arguments, and Triton's options.

    @cached_property
    def binaries(self) -> dict[Any, tuple[Any, list[Any]]]:
        """What Triton has compiled, each with its constexpr arguments in order."""
        return {}

    def start(
        self,
        kernel: Any,
        programs: int,
        tensors: Sequence[Any],
        arguments: Sequence[Any],
        sums: Tensor | None = None,
    ) -> None:
        """Launches the kernel. `tensors` are all that its `arguments` point to.

        An optional tensor that is absent is None. Later launches reuse the binary, since Triton's
        own lookup is slow. `sums` goes to the kernel's last argument, `sums_ptr`.
        """
        device = tensors[0].get_device()
        # Triton compiles for each pointer's type, and for whether it is aligned.
        key = device, *[x is None or (x.dtype, x.data_ptr() % 16) for x in tensors]
        if (found := self.binaries.get(key)) and (stream := stream_if_current(device)) is not None:
            binary, constexprs = found
            # This is what `binary[grid](…)` ends in, less Triton's hooks for its own profiler.
            loaded = binary.function, binary.packed_metadata, None, None, None
            last = constexprs if sums is None else (*constexprs[:-1], sums)
            binary.run(programs, 1, 1, stream, *loaded, *arguments, *last)
            return
        with torch.cuda.device(device):
            binary = kernel[(programs,)](*arguments, **self.constants, **sums_for(kernel, sums))
        if binary is not None:  # Triton's interpreter compiles nothing.
            names = kernel.arg_names[len(arguments) :]
            self.binaries[key] = binary, [*map(self.constants.get, names)]


@dataclass(frozen=True)
class Launch(Launcher):
    """All that one launch needs beside its tensors. The op takes it as JSON."""

    input_shape: Sequence[int]
    input_strides: Sequence[int]
    output_shape: Sequence[int]
    output_strides: Sequence[int]
    programs: int
    constants: dict[str, Any]
    summed_parts: int = 0  # The kernel stores a norm's sums for so many parts of its output.

    def to_json(self) -> str:
        """Returns the text that `parse_launch` reads."""
        # A file that version 0.1 emitted may have defined the op, and its `Launch` has no
        # `summed_parts`. So that field is written only where it is used.
        return json.dumps(astuple(self)[: None if self.summed_parts else -1])


@dataclass(frozen=True, eq=False)
class KernelCall:
    """The `compute` of a layer that runs a generated kernel."""

    kernel: Any
    launch: Launch
    has_residual: bool
    op: Any
    op_arguments: tuple[Any, ...]  # These follow the tensors.

    def __call__(self, layer: Layer, x: Tensor, residual: Tensor | None) -> Any:
        """Computes the whole layer."""
        if not torch.compiler.is_exporting():
            return self.op(x, layer.weight, layer.bias, residual, *self.op_arguments)
        # A package runs where our op is not defined.
        launch, (y, sums) = self.launch, _empty_outputs(x, self.launch)
        x = restride(x, tuple(launch.input_strides))
        residual = None if residual is None else restride(residual, y.stride())
        arguments = x, layer.weight, layer.bias, residual, y, launch.input_shape[0]
        constants = {k: v for k, v in launch.constants.items() if k != "enable_fp_fusion"}
        start_in_export(self.kernel, launch.programs, arguments, constants, sums)
        return op_result(y, sums)

    def compile(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles the kernel for a card. Triton takes a dtype in the place of a tensor."""
        pointers = dtype, dtype, dtype, dtype if self.has_residual else None, dtype
        sums = sums_for(self.kernel, example_sums(device) if self.launch.summed_parts else None)
        with torch.cuda.device(device):
            self.kernel.warmup(*pointers, 1, grid=(1,), **self.launch.constants, **sums)


def op_schema_of(operands: str, has_sums: bool = False) -> str:
    """Returns the schema of an op that takes these tensors first."""
    return f"({operands}, {_GEOMETRY}) -> {'(Tensor, Tensor)' if has_sums else 'Tensor'}"


def op_result(y: Tensor, sums: Tensor | None) -> Any:
    """Returns an op's result: its output alone, or its output and its sums."""
    return y if sums is None else (y, sums)


def start_in_export(
    kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any], sums: Any
) -> None:
    """Launches a kernel so that `torch.export` records it, with its defaults passed explicitly."""
    defaults = {it.name: it.default for it in kernel.params if it.has_default}
    start = torch.library.wrap_triton(kernel)[(programs,)]
    start(*arguments, **defaults | constants | sums_for(kernel, sums))


def sums_for(kernel: Any, sums: Any) -> dict[str, Any]:
    """Returns the keyword that gives a kernel its sums, if it takes any."""
    return {"sums_ptr": sums} if kernel.arg_names[-1] == "sums_ptr" else {}


def require_plain_convolution(layer: Layer, may_be_transposed: bool = False) -> None:
    """Raises `NotExact` for a layer that no generated kernel can compute."""
    require(len(layer.stride) <= 2, "a 1-d or 2-d convolution")
    require(may_be_transposed or not layer.transposed, "a convolution that is not transposed")
    require_kernel_dtype(layer)
    require_kernel_sizes(layer)


def require_kernel_sizes(layer: Layer, *more: int) -> None:
    """Raises `NotExact` if its input, its output or a count in `more` is empty or too large."""
    sizes = prod(layer.input_shape), prod(layer.output_shape), *more
    require(min(sizes) > 0 and max(sizes) <= MAX_KERNEL_ELEMENTS, "tensors that 32 bits can index")


def require_kernel_dtype(layer: Layer) -> None:
    """Raises `NotExact` for a layer whose numbers, or whose norm, no generated kernel has."""
    require(not layer.norm, "no batch norm")
    require(layer.weight.dtype in (torch.float32, torch.float16, torch.bfloat16), "16 or 32 bits")


def dot_precision() -> str:
    """Returns how `tl.dot` may multiply float32, which is as cuDNN's convolutions may."""
    allowed = convolutions_allow_tf32()
    # cuDNN obeys the environment variable by itself, and Triton does not.
    return "tf32" if allowed and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" else "ieee"


def gets_tensor_cores(layer: Layer) -> bool:
    """Returns whether `tl.dot` would run this layer on the tensor cores."""
    return layer.weight.itemsize == 2 or dot_precision() == "tf32"


def with_kernel(
    layer: Layer,
    kernel: Any,
    packed_weight: Tensor,
    *,
    channels_last: bool,
    programs: int,
    name: str = "",
    **constants: Any,
) -> Layer:
    """Returns the layer as computed by `kernel(x, packed_weight, bias, residual, y, batch)`.

    Its op is named after the kernel, unless it is given a `name`.
    """
    launch = Launch(
        [*layer.input_shape],
        dense_strides(layer.input_shape, channels_last),
        [*layer.output_shape],
        dense_strides(layer.output_shape, channels_last),
        programs,
        # Triton has announced that it will stop fusing multiplies and adds by default.
        constants | epilogue_constants(layer) | {"enable_fp_fusion": True},
    )
    weight, bias = layer.weight, layer.bias
    if bias is None:  # Unlike `weight.new_zeros`, this is traced as a constant, and so made once.
        bias = torch.zeros(layer.output_shape[1], dtype=weight.dtype, device=weight.device)
    packed = replace(layer, weight=packed_weight, bias=bias.contiguous())
    return with_kernel_launch(packed, kernel, launch, op_geometry(layer), name)


def with_kernel_launch(
    layer: Layer, kernel: Any, launch: Launch, geometry: Sequence[Any], name: str = ""
) -> Layer:
    """Returns a layer whose weight is packed already, as computed by this launch."""
    name = fused_op_name(name or kernel.__name__.removeprefix("fuseprof_"), layer)
    schema = op_schema_of(_OPERANDS, layer.has_sums)
    op = custom_op(name, schema, partial(_run_kernel_op, kernel), _empty_result)
    arguments = *geometry, launch.to_json()
    return replace(layer, compute=KernelCall(kernel, launch, layer.has_residual, op, arguments))


def op_geometry(layer: Layer) -> tuple[Any, ...]:
    """Returns the arguments that tell a trace's reader which convolution an op computes."""
    steps = layer.stride, layer.padding, layer.dilation
    return [*layer.weight.shape], *steps, layer.transposed, layer.output_padding, layer.groups


def launch_into(
    y: Tensor,
    kernel: Any,
    launch: Launch,
    x: Tensor,
    packed_weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    """Fills `y` and `sums`. Operands are copied only if their strides are not the kernel's."""
    # The kernel has its sizes compiled in, so other ones would take it out of bounds.
    fits = [*x.shape] == launch.input_shape and x.dtype == packed_weight.dtype
    if not fits or (residual is not None and residual.shape != y.shape):
        raise ValueError("a generated kernel was given other operands than it was built for")
    x = restride(x, tuple(launch.input_strides))
    residual = None if residual is None else restride(residual, y.stride())
    tensors = x, packed_weight, bias, residual, y
    launch.start(kernel, launch.programs, tensors, (*tensors, launch.input_shape[0]), sums)


def dense_strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    """Returns the strides of a tensor with no gaps, in one of the two layouts."""
    if not channels_last:
        return [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = [shape[1]]
    for size in shape[:1:-1]:
        strides.append(strides[-1] * size)
    return [strides[-1], 1, *strides[-2::-1]]


def _run_kernel_op(kernel: Any, x: Tensor, *arguments: Any) -> Any:
    y, sums = _empty_outputs(x, launch := parse_launch(arguments[-1]))
    packed_weight, bias, residual = arguments[:3]
    launch_into(y, kernel, launch, x, packed_weight, bias, residual, sums)
    return op_result(y, sums)


def _empty_result(x: Tensor, *arguments: Any) -> Any:
    return op_result(*_empty_outputs(x, parse_launch(arguments[-1])))


def _empty_outputs(x: Tensor, launch: Launch) -> tuple[Tensor, Tensor | None]:
    y = x.new_empty_strided(launch.output_shape, launch.output_strides)
    return y, empty_sums(y, launch.summed_parts) if launch.summed_parts else None


@cache
def parse_launch(text: str) -> Launch:
    """Reads an op's last argument."""
    return Launch(*json.loads(text, object_hook=with_tuples))


def with_tuples(constants: dict[str, Any]) -> dict[str, Any]:
    """Triton takes tuples, which JSON has turned into lists."""
    return {name: tuple(it) if type(it) is list else it for name, it in constants.items()}
