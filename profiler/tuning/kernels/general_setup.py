"""Works out the general kernel's constants for a layer."""

from dataclasses import replace
from math import gcd, prod
from typing import Any

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.epilogue import activation_constants, epilogue_constants
from profiler.tuning.kernels.general_launch import (
    VECTOR_BYTES,
    GeneralCall,
    GeneralLaunch,
    with_launch,
)
from profiler.tuning.kernels.geometry import blocks_of, power_of_two
from profiler.tuning.kernels.launch import (
    MAX_KERNEL_ELEMENTS,
    MIN_DOT_SIZE,
    dot_precision,
    gets_tensor_cores,
    require_kernel_dtype,
)
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_BLOCKS = "BLOCK_M", "BLOCK_N", "BLOCK_K"
_MAX_BLOCK_PIXELS = 512  # The kernel's `_divide` holds up to here.
_SPARE_SHARED_BYTES, _ROW_STEP_BYTES = 4 << 10, 64


def can_use_descriptor(layer: Layer, rows: int) -> bool:
    """Returns whether the card can copy this layer's tiles by itself.

    They must go from shared memory straight to the tensor cores. Where a tile passes through
    registers, Triton 3.6 gives wrong results now and then, as if the next copy overtook the read.
    """
    channels, size = layer.input_shape[1], layer.weight.itemsize
    is_aligned = channels * size % VECTOR_BYTES == 0
    # Past the end of a group lie the next one's channels, and not zeros.
    is_whole = layer.groups == 1 or channels // layer.groups % _channel_step(layer) == 0
    is_dense = (layer.transposed or layer.stride[-1] == 1) and not _is_upright(layer, rows)
    has_hardware = gets_tensor_cores(layer) and card_of(layer.weight.device).has_descriptors
    return is_aligned and is_whole and is_dense and has_hardware


def row_axis(layer: Layer) -> int | None:
    """Returns the axis along which a program can take several rows of outputs, if there is one."""
    taps, rank = layer.weight.shape[2:], len(layer.stride)
    axes = [] if layer.transposed else [[-1], [-2, -1], [-2]][rank - 1]
    return next((axis for axis in axes if taps[axis] > 1 and layer.stride[axis] == 1), None)


def _is_upright(layer: Layer, rows: int) -> bool:
    return rows > 1 and row_axis(layer) == -1


def as_general_product(
    layer: Layer, pixels: int, channels: int, rows: int, with_descriptor: bool
) -> Layer:
    """Returns the layer as computed by the kernel, in `rows` blocks of pixels × channels."""
    require_kernel_dtype(layer)
    require(layer.weight.numel() <= MAX_KERNEL_ELEMENTS, "a weight that 32 bits can index")
    require(pixels <= _MAX_BLOCK_PIXELS, f"at most {_MAX_BLOCK_PIXELS} pixels in a block")
    require(rows == 1 or row_axis(layer), "an axis with several taps and no stride")
    is_upright = _is_upright(layer, rows)
    with_descriptor &= can_use_descriptor(layer, rows) and pixels >= 64
    launch = GeneralLaunch({}, _growth(layer), with_descriptor, is_upright)
    groups = 1 if layer.is_depthwise else layer.groups
    constants = {
        "GROUPS": groups,
        "CHANNELS": layer.input_shape[1] // groups,
        "OUT_CHANNELS": layer.output_shape[1] // groups,
        "DEPTHWISE": layer.is_depthwise,
        "PART_STARTS": None,
        "TRANSPOSED": layer.transposed,
        "HAS_DEPTH": len(layer.stride) + is_upright == 3,
        **_axis_constants(layer, launch),
        "ROWS": rows,
        "BLOCK_M": pixels,
        "BLOCK_N": channels,
        "BLOCK_K": channels if layer.is_depthwise else _channel_step(layer),
        "PRECISION": dot_precision(),
        "IS_HUGE": False,
        "SHUFFLE": 1,
        **input_activation_constants(()),
        **epilogue_constants(layer),
    }
    return with_launch(layer, replace(launch, constants=_fitted(layer, constants)))


def with_constants(layer: Layer, changes: dict[str, Any]) -> Layer:
    """Returns a layer that the general kernel computes, with some other constants."""
    assert isinstance(layer.compute, GeneralCall)
    launch = layer.compute.launch
    constants = _fitted(layer, launch.constants | changes)
    has_plain_loads = constants["PART_STARTS"] or constants["INPUT_ACTIVATION"]
    has_descriptor = launch.has_descriptor and not has_plain_loads
    return with_launch(layer, replace(launch, constants=constants, has_descriptor=has_descriptor))


def input_activation_constants(activation: tuple[Any, ...]) -> dict[str, str | float]:
    """Returns the constants with which the kernel applies this activation to what it loads."""
    return {f"INPUT_{name}": value for name, value in activation_constants(activation).items()}


def _fitted(layer: Layer, constants: dict[str, Any]) -> dict[str, Any]:
    """Adds the warps and the stages, and shortens the steps where that leaves room for those.

    Two programs should fit a multiprocessor, so that one multiplies while the other stores.
    """
    pixels, channels, step, rows = (constants[it] for it in (*_BLOCKS, "ROWS"))
    warps = 8 if pixels * channels >= 128 * 128 else 4
    if constants["DEPTHWISE"]:
        return constants | {"num_warps": warps, "num_stages": 1}
    column = constants["TAPS_H"] if rows > 1 else 1
    line_bytes = ((rows + column - 1) * pixels + column * channels) * layer.weight.itemsize
    room = card_of(layer.weight.device).shared_bytes - _SPARE_SHARED_BYTES

    def steps() -> int:
        taps = (blocks_of(constants[f"TAPS_{it}"], constants[f"TAP_STEP_{it}"]) for it in "DHW")
        return prod(taps) // column * blocks_of(constants["CHANNELS"], step)

    if rows > 1:
        step = min(step, _ROW_STEP_BYTES // layer.weight.itemsize)
    # With a single step, nothing would be loaded while the tensor cores work.
    while rows > 1 and step > MIN_DOT_SIZE and (4 * step * line_bytes > room or steps() == 1):
        step //= 2
    require(2 * step * line_bytes <= room, "blocks that fit the shared memory")
    wanted = 2 + (steps() > 9) if rows > 1 else 2 + (steps() > 4) + (steps() > 12)
    fitting = room // 2 // (step * line_bytes)
    if fitting < (2 if rows > 1 else 3):
        fitting = max(room // (step * line_bytes) - 1, 2)  # Blackwell keeps one stage more.
    return constants | {"BLOCK_K": step, "num_warps": warps, "num_stages": min(wanted, fitting)}


def _growth(layer: Layer) -> list[tuple[int, int, int]]:
    axes = zip(layer.kernel_spans, layer.stride, layer.padding, layer.output_padding, strict=True)
    return [
        (step, span - step - 2 * pad + extra, 1)
        if layer.transposed
        else (1, step + 2 * pad - span, step)
        for span, step, pad, extra in axes
    ]


def _axis_constants(layer: Layer, launch: GeneralLaunch) -> dict[str, int]:
    axes = [*zip(layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation, strict=True)]
    constants: dict[str, int] = {}
    for name, axis in zip("DHW", launch.in_three_axes(axes, (1, 1, 0, 1)), strict=True):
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
    return min(steps, key=lambda it: blocks_of(channels, it) * (it + MIN_DOT_SIZE // 2))
