"""The general kernel is exact for any layer, at any size."""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.general_setup import as_general_product, can_use_descriptor, row_axis
from profiler.tuning.kernels.geometry import blocks_of, power_of_two, round_up
from profiler.tuning.kernels.launch import MAX_FEW_OUTPUTS, MIN_DOT_SIZE, gets_tensor_cores
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Candidate,
    Priority,
    Steps,
    apply_steps,
    exact_steps,
    layer_rewrite,
)
from profiler.tuning.rewrites.groups import merging_steps
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.neighbours import (
    fuse_concatenation,
    fuse_input_activation,
    fuse_pixel_shuffle,
)

_Block = tuple[int, int, int]  # These are its pixels, its output channels and its rows.

_ROWS, _MAX_COLUMN_TAPS = 4, 11
_MIN_WIDE_CHANNELS = 32
_MAX_ROUNDING_UP = 1.15  # A descriptor's blocks may cover this many times a row's pixels.


def general_steps(layer: Layer) -> list[Steps]:
    """Returns the configurations that are worth timing on a layer, the likeliest first."""
    if not (layer.is_depthwise or gets_tensor_cores(layer)):
        return []
    if merging := merging_steps(layer):
        return [merging + steps for steps in general_steps(apply_steps(layer, merging))]
    first, second = _blocks(layer)
    neighbours = (fuse_pixel_shuffle,), (fuse_concatenation,)
    found = []
    for block, loads in [(first, "tiles"), (second, "tiles"), (first, "plain")]:
        loads = loads if _suits_descriptor(layer, block) else "plain"
        kernel = (channels_last,), (general_kernel, *block, loads)
        if (steps := exact_steps(layer, [*kernel, *neighbours]))[:2] == kernel:
            found.append(steps)
    if layer.input_activation and found:
        # Each tap applies the activation again, which costs least where rows are reused.
        fused = (channels_last,), (general_kernel, *first, "plain"), (fuse_input_activation,)
        found.insert(0 if first[2] > 1 else 2, exact_steps(layer, [*fused, *neighbours]))
    return [*dict.fromkeys(found)]


def _blocks(layer: Layer) -> tuple[_Block, _Block]:
    """Returns the two likeliest blocks. They follow timings of many layers on an H200."""
    axis, pixels = row_axis(layer), layer.output_shape[0] * prod(layer.output_shape[2:])
    taps = layer.weight.size(axis) if axis else 1
    rows = _ROWS if 1 < taps <= _MAX_COLUMN_TAPS else 1
    if layer.is_depthwise:
        return (32, 32, rows), (16, 64, rows)
    outputs = layer.output_shape[1] // layer.groups
    channels = min(max(power_of_two(outputs), MIN_DOT_SIZE), 128)
    per_pixel = blocks_of(outputs, channels) * layer.groups
    waves = blocks_of(pixels, 128) * per_pixel / card_of(layer.weight.device).multiprocessors
    small, usual = (64, min(channels, 64), 1), (128 if channels > 32 else 256, channels, 1)
    if waves < 1:
        return (64, channels, 1), small if channels > 64 else (128, channels, 1)
    if layer.weight.numel() <= 128 * layer.output_shape[1]:  # Memory holds such a layer back.
        return small, usual
    # Along a 1-d layer's own axis, rows are gathered pixel by pixel, which pays only when narrow.
    most_channels = MAX_FEW_OUTPUTS if axis == -2 else MAX_FEW_OUTPUTS // 2
    if rows > 1 and channels <= most_channels and waves >= 2:
        return (64, channels, rows), (128, 32, rows) if (channels, axis) == (32, -2) else usual
    return usual, (256, 128, 1) if channels == 128 and waves >= 8 else (64, channels, 1)


def _suits_descriptor(layer: Layer, block: _Block) -> bool:
    width = layer.input_shape[-1] if layer.transposed else layer.output_shape[-1]
    is_filled = round_up(width, block[0]) <= _MAX_ROUNDING_UP * width
    return is_filled and can_use_descriptor(layer, block[2]) and not layer.input_parts


def _candidates(layer: Layer) -> Iterator[Candidate]:
    count, is_likely = _prospects(layer)
    for index, steps in enumerate(general_steps(layer)[:count] if count else []):
        yield Candidate(steps, Priority.USUAL if is_likely and not index else Priority.PROMISING)


def _prospects(layer: Layer) -> tuple[int, bool]:
    """Returns how many configurations are worth timing, and whether the first is likely to win.

    At a size that it has planned for, cuDNN is slow on grouped layers and on few outputs. On a wide
    layer it is a little faster, so the kernel wins only by the passes that it saves.
    """
    rank, channels = len(layer.stride), layer.input_shape[1]
    if channels == layer.groups > 1:  # Other kernels have the usual depthwise layers.
        return int(layer.is_depthwise and (rank > 2 or max(layer.dilation) > 1)), False
    if layer.groups > 1 or layer.neighbour_names:
        return 3, True
    if channels < _MIN_WIDE_CHANNELS or prod(layer.weight.shape[2:]) == 1:
        return 0, False
    if layer.output_shape[1] <= MAX_FEW_OUTPUTS or rank == 1 or layer.input_shape[-2] == 1:
        return 2, True
    saves_a_pass = layer.epilogue_names and "relu" not in layer.epilogue_names
    return 2 if layer.transposed or saves_a_pass else 0, False


@layer_rewrite(
    candidates=_candidates,
    generated=True,
    fuses_epilogue=True,
    replaces_convolution=True,
    takes_any_size=True,
)
def general_kernel(layer: Layer, pixels: int, channels: int, rows: int, loads: str) -> Layer:
    """Multiplies blocks of pixels by each tap's weight. `loads` may ask for a tensor descriptor."""
    return as_general_product(layer, pixels, channels, rows, loads == "tiles")
