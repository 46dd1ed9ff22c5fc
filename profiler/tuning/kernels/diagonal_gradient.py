"""The weight gradient of a depthwise layer with a large kernel, on the tensor cores.

For one row of the kernel, a matrix product sums grad[row, i] * x[row + ky, j] over all the rows of
all the images, for every pair of columns. The gradient of a tap is the sum of one diagonal:

    for each channel, block of TAP_ROWS rows of the kernel and share of the tiles, in parallel:
        for each BLOCK_K tiles of the share, where a tile is TILE outputs of one row:
            pairs += dot(transposed(the tiles of grad), the TAP_ROWS windows of x under them)
        result[share, channel, ky, kx] = the sum over i of pairs[i, ky, i * STRIDE_RIGHT + kx]
"""

from profiler.tuning.kernels.bands import window_across
from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.geometry import blocks_of, height_and_width, power_of_two
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import MIN_DOT_SIZE, dot_precision
from profiler.tuning.kernels.weight_gradient import require_depthwise_gradient, with_gradient_kernel
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_MAX_PAIR_TILE, _MAX_PAIR_WINDOW = 64, 256


@triton.jit()
def fuseprof_diagonal_conv_weight_backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    STRIDE_DOWN: tl.constexpr,
    STRIDE_RIGHT: tl.constexpr,
    ABOVE: tl.constexpr,  # This is the padding.
    LEFT: tl.constexpr,
    SHARES: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,  # A tile reads this many columns of the input.
    BEFORE: tl.constexpr,  # The first window starts this far outside the input.
    TAP_ROWS: tl.constexpr,
    TAP_COLUMNS: tl.constexpr,  # This is the kernel's width, as a power of two.
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums one share of TAP_ROWS rows of one channel's kernel."""
    TILES: tl.constexpr = (OUT_WIDTH + TILE - 1) // TILE
    ROW_BLOCKS: tl.constexpr = (KERNEL_HEIGHT + TAP_ROWS - 1) // TAP_ROWS
    # Neighbouring programs read the same tiles, which so stay in the cache.
    first_ky = tl.program_id(0) % ROW_BLOCKS * TAP_ROWS
    share = tl.program_id(0) // ROW_BLOCKS % SHARES
    channel = tl.program_id(0) // (ROW_BLOCKS * SHARES)
    # `i` counts through a tile, and `j` through the windows of all the kernel's rows.
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TAP_ROWS * WINDOW)[None, :]
    pairs = tl.zeros((TILE, TAP_ROWS * WINDOW), tl.float32)
    for start in range(share * BLOCK_K, BATCH * OUT_HEIGHT * TILES, SHARES * BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        tile, y_row, image = k % TILES, k // TILES % OUT_HEIGHT, k // (TILES * OUT_HEIGHT)
        plane, wanted = image * CHANNELS + channel, image < BATCH
        y_column = tile[None, :] * TILE + i
        y_rows = grad_ptr + ((plane * OUT_HEIGHT + y_row) * OUT_WIDTH)[None, :]
        grads = tl.load(y_rows + y_column, wanted[None, :] & (y_column < OUT_WIDTH), 0.0)
        row = (y_row * STRIDE_DOWN - ABOVE + first_ky)[:, None] + j // WINDOW
        column = (tile * (TILE * STRIDE_RIGHT) - BEFORE)[:, None] + j % WINDOW
        inside = wanted[:, None] & (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        inputs = tl.load(x_ptr + (plane[:, None] * HEIGHT + row) * WIDTH + column, inside, 0.0)
        pairs = tl.dot(grads, inputs, pairs, input_precision=PRECISION)

    # Shifting each row of the pairs turns the diagonals into columns.
    tap = tl.arange(0, TAP_ROWS * TAP_COLUMNS)
    ky, kx = tap // TAP_COLUMNS, tap % TAP_COLUMNS
    under = i * STRIDE_RIGHT + kx[None, :] + (BEFORE - LEFT)
    in_window = (under >= 0) & (under < WINDOW)
    shifted = tl.gather(pairs, ky[None, :] * WINDOW + tl.where(in_window, under, 0), 1)
    rows = (share * CHANNELS + channel) * KERNEL_HEIGHT + first_ky + ky
    is_tap = (first_ky + ky < KERNEL_HEIGHT) & (kx < KERNEL_WIDTH)
    tl.store(
        sums_ptr + rows * KERNEL_WIDTH + kx, tl.sum(tl.where(in_window, shifted, 0.0), 0), is_tap
    )


def as_diagonal_gradient(layer: Layer, columns: int, tiles: int) -> Layer:
    """Returns a layer that computes the weight gradient, `tiles` tiles at a time.

    A program takes as many rows of the kernel as give its product about this many `columns`.
    """
    require_depthwise_gradient(layer)
    down, across = height_and_width(layer)
    tile = min(max(power_of_two(across.output_size), MIN_DOT_SIZE), _MAX_PAIR_TILE)
    window = window_across(layer, tile)
    width, tap_columns = max(power_of_two(window.size), MIN_DOT_SIZE), power_of_two(across.taps)
    require(max(width, tap_columns) <= _MAX_PAIR_WINDOW, "a narrower kernel")
    tap_rows = min(max(columns // max(width, tap_columns), 1), power_of_two(down.taps))
    programs = layer.groups * blocks_of(down.taps, tap_rows)
    steps = blocks_of(layer.input_shape[0] * down.output_size * window.tiles, tiles)
    shares = min(max(4 * card_of(layer.weight.device).multiprocessors // programs, 1), steps)
    return with_gradient_kernel(
        layer,
        fuseprof_diagonal_conv_weight_backward,
        shares,
        programs * shares,
        TILE=tile,
        WINDOW=width,
        BEFORE=window.before,
        TAP_ROWS=tap_rows,
        TAP_COLUMNS=tap_columns,
        BLOCK_K=tiles,
        PRECISION=dot_precision(),
        num_warps=2 if tile == MIN_DOT_SIZE else 4,
        num_stages=3,
    )
