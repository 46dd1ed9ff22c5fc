"""A convolution as a banded matrix product over tiles of pixels, on the tensor cores.

A tile of output pixels, with all its channels, is one row of the product. The inputs that the tile
reads are a few runs of neighbouring memory, one for each input row:

    for each block of BLOCK_M tiles of one group, in parallel:
        sums = bias
        for k in range(0, DEPTH, BLOCK_K):
            sums += dot(each tile's inputs[k : k + BLOCK_K], band[group, k : k + BLOCK_K])
        y[the tiles] = activation(sums + residual[the tiles])

It loads each input more often than the rolling kernel does. But its band may have any depth, and
it skips the padding of an image that is no wider than a tile.
"""

from itertools import product
from typing import NamedTuple

import torch.nn.functional as F

from profiler.tuning.kernels.bands import (
    Window,
    banded_weight,
    window_across,
    window_along,
)
from profiler.tuning.kernels.epilogue import finish_and_store
from profiler.tuning.kernels.geometry import blocks_of, height_and_width, power_of_two, round_up
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import (
    MIN_DOT_SIZE,
    dot_precision,
    require_plain_convolution,
    with_kernel,
)
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_TILE_HEIGHTS, _TILE_WIDTHS = (1, 2, 4, 8), (1, 2, 4, 8, 16, 32, 64)
_MAX_BAND_COLUMNS, _MAX_BAND_BYTES = 128, 2**28
_BAND_STEP_BYTES = 128  # Each step of the loop takes this much of a tile's inputs.
# The cost model takes loading one input to be as slow as multiplying it by this many columns.
_LOAD_COST_IN_COLUMNS = 64


@triton.jit(do_not_specialize=["batch"])
def fuseprof_tiled_convolution(
    x_ptr: tl.tensor,
    band_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    batch: tl.tensor,
    GROUPS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,  # One group has this many.
    # Heights are in rows. Widths are in elements, which is pixels times a group's channels.
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,  # A tile's window is the part of the input that it reads.
    WINDOW_WIDTH: tl.constexpr,
    STEP_DOWN: tl.constexpr,  # Neighbouring windows are this far apart.
    STEP_RIGHT: tl.constexpr,
    ABOVE: tl.constexpr,  # The first window starts this far outside the input.
    LEFT: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr = 1.0,
) -> None:
    """Computes BLOCK_M tiles of one group."""
    TILES_DOWN: tl.constexpr = (OUT_HEIGHT + TILE_HEIGHT - 1) // TILE_HEIGHT
    TILES_ACROSS: tl.constexpr = (OUT_WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    # Neighbouring programs have the same group, so that its band stays in the cache.
    blocks = tl.cdiv(batch * (TILES_DOWN * TILES_ACROSS), BLOCK_M)
    group = tl.program_id(0) // blocks
    # The tiles of all images are numbered in reading order. Each is one row of the product.
    tile = (tl.program_id(0) % blocks * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    tile_column, tile_row = tile % TILES_ACROSS, tile // TILES_ACROSS % TILES_DOWN
    image = tile // (TILES_DOWN * TILES_ACROSS)
    plane = image * GROUPS + group

    # Each column of the product is one element of a tile.
    n = tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        # `k` counts through a window in reading order. What lies outside the input counts as zero.
        k = start + tl.arange(0, BLOCK_K)
        row = tile_row * STEP_DOWN - ABOVE + (k // WINDOW_WIDTH)[None, :]
        column = tile_column * STEP_RIGHT - LEFT + (k % WINDOW_WIDTH)[None, :]
        inside = (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        wanted = (image < batch) & (k < WINDOW_HEIGHT * WINDOW_WIDTH)[None, :]
        inputs = tl.load(x_ptr + (plane * HEIGHT + row) * WIDTH + column, inside & wanted, 0.0)
        band = tl.load(band_ptr + (group * BLOCK_N + n) * DEPTH + k[:, None])
        sums = tl.dot(inputs, band, sums, input_precision=PRECISION)
    sums += tl.load(bias_ptr + group * OUT_CHANNELS + n % OUT_CHANNELS).to(tl.float32)

    # These are the places of the tiles' elements in the output. Tiles may hang over its edges.
    y_row = tile_row * TILE_HEIGHT + n // TILE_WIDTH
    y_column = tile_column * TILE_WIDTH + n % TILE_WIDTH
    mask = (image < batch) & (n < TILE_HEIGHT * TILE_WIDTH)
    mask &= (y_row < OUT_HEIGHT) & (y_column < OUT_WIDTH)
    offsets = (plane * OUT_HEIGHT + y_row) * OUT_WIDTH + y_column
    finish_and_store(
        sums, residual_ptr, y_ptr, offsets, mask, ACTIVATION, FIRST_ARG, SECOND_ARG, RESIDUAL_SLOPE
    )


class _Band(NamedTuple):
    """The sizes of the banded matrix for one shape of tile."""

    down: Window
    across: Window
    depth: int
    columns: int
    step: int  # The kernel takes this much of the depth at a time.


def _band_sizes(layer: Layer, tile_height: int, tile_width: int) -> _Band:
    inputs, outputs = layer.weight.size(1), layer.weight.size(0) // layer.groups
    down = window_along(height_and_width(layer)[0], tile_height)
    across, step = window_across(layer, tile_width), _BAND_STEP_BYTES // layer.weight.itemsize
    columns = max(power_of_two(tile_height * tile_width * outputs), MIN_DOT_SIZE)
    return _Band(down, across, round_up(down.size * across.size * inputs, step), columns, step)


def _band_fits(layer: Layer, band: _Band) -> bool:
    size_bytes = layer.groups * band.depth * band.columns * layer.weight.itemsize
    return band.columns <= _MAX_BAND_COLUMNS and size_bytes <= _MAX_BAND_BYTES


def cheapest_tiles(layer: Layer) -> list[tuple[int, int]]:
    """Returns the heights and widths of the tiles that fit, by a model of their cost.

    A larger tile loads each input fewer times, but its band has more zeros to multiply.
    """
    rows = height_and_width(layer)[0].output_size
    least = 8 if layer.is_depthwise else 1  # A narrower tile of one channel cannot load vectors.
    tiles = product(_TILE_HEIGHTS, (width for width in _TILE_WIDTHS if width >= least))
    bands = {tile: _band_sizes(layer, *tile) for tile in tiles if tile[0] < 2 * rows}

    def cost(tile: tuple[int, int]) -> int:
        down, across, depth, columns, _ = bands[tile]
        return down.tiles * across.tiles * depth * (columns + _LOAD_COST_IN_COLUMNS)

    return sorted((tile for tile in bands if _band_fits(layer, bands[tile])), key=cost)


def as_banded_tiles(layer: Layer, tile_height: int, tile_width: int, block: int) -> Layer:
    """Returns the layer as computed by this kernel, with `block` tiles in each program."""
    require_plain_convolution(layer)
    require(layer.groups == 1 or layer.is_depthwise, "one group or depthwise")
    band = _band_sizes(layer, tile_height, tile_width)
    require(_band_fits(layer, band), "a smaller band")
    down, across, device = band.down, band.across, layer.weight.device
    inputs, outputs = layer.weight.size(1), layer.weight.size(0) // layer.groups
    matrix = banded_weight(layer, down.taps(device), across.taps(device)).flatten(1, 2)
    padding = 0, band.depth - matrix.size(2), 0, band.columns - matrix.size(1)
    return with_kernel(
        layer,
        fuseprof_tiled_convolution,
        F.pad(matrix, padding).contiguous(),
        channels_last=layer.groups == 1,
        programs=layer.groups * blocks_of(layer.input_shape[0] * down.tiles * across.tiles, block),
        GROUPS=layer.groups,
        OUT_CHANNELS=outputs,
        HEIGHT=down.axis.size,
        WIDTH=across.axis.size * inputs,
        OUT_HEIGHT=down.axis.output_size,
        OUT_WIDTH=across.axis.output_size * outputs,
        TILE_HEIGHT=tile_height,
        TILE_WIDTH=tile_width * outputs,
        WINDOW_HEIGHT=down.size,
        WINDOW_WIDTH=across.size * inputs,
        STEP_DOWN=tile_height * down.axis.stride,
        STEP_RIGHT=tile_width * across.axis.stride * inputs,
        ABOVE=down.before,
        LEFT=across.before * inputs,
        DEPTH=band.depth,
        BLOCK_M=block,
        BLOCK_N=band.columns,
        BLOCK_K=band.step,
        PRECISION=dot_precision(),
        num_warps=max(block // 16, 4),  # Four warps work together on 64 rows of a product.
        num_stages=3,
    )
