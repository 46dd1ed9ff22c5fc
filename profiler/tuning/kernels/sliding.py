"""A depthwise convolution on the ordinary cores, with its sums in registers.

Each lane owns a strip of ROWS outputs, one above another, in one channel. It loads each input of
a column once, and uses it for every output of the strip that needs it:

    for each strip, in parallel:
        sums[0 … ROWS - 1] = bias
        for kx in range(KERNEL_WIDTH):
            inputs = the column of x that lies under column kx of the kernel, for the whole strip
            for r in range(ROWS), ky in range(KERNEL_HEIGHT):
                sums[r] += inputs[r * STRIDE_DOWN + ky] * weight[ky, kx]
        y[the strip] = activation(sums + residual[the strip])

A transposed layer is the same, on an input whose pixels are spread apart. The zeros are skipped.
"""

from math import log

from profiler.tuning.kernels.epilogue import finish_and_store
from profiler.tuning.kernels.geometry import Axis, blocks_of, height_and_width, round_up
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import require_plain_convolution, with_kernel
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_SLIDING_WARPS, _THREADS_IN_WARP = 4, 32
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_MAX_ROUNDING_UP = 1.2  # Giving each channel its own programs may need this many times the lanes.
_MAX_UNROLLED_LOADS = 64  # Triton's compile time soars with more loads in a kernel.


@triton.jit(do_not_specialize=["batch"])
def fuseprof_depthwise_convolution(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    batch: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    STRIDE_DOWN: tl.constexpr,
    STRIDE_RIGHT: tl.constexpr,
    SPREAD_DOWN: tl.constexpr,  # This divides ROWS.
    SPREAD_RIGHT: tl.constexpr,
    ABOVE: tl.constexpr,  # This is the padding.
    LEFT: tl.constexpr,
    FLIPPED: tl.constexpr,  # The taps are read from the last to the first.
    ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAMS_IN_PLANE: tl.constexpr,  # This is 0 if a program has several channels or images.
    UNROLL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr = 1.0,
) -> None:
    """Computes BLOCK strips."""
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    TAPS: tl.constexpr = KERNEL_HEIGHT * KERNEL_WIDTH
    STRIPS_DOWN: tl.constexpr = (OUT_HEIGHT + ROWS - 1) // ROWS
    if PROGRAMS_IN_PLANE:  # The channel is a scalar, so a thread loads each tap only once.
        plane = tl.program_id(0) // PROGRAMS_IN_PLANE
        lane = tl.program_id(0) % PROGRAMS_IN_PLANE * BLOCK + tl.arange(0, BLOCK)
        y_column = lane % OUT_WIDTH if STRIPS_DOWN > 1 else lane
        y_top = lane // OUT_WIDTH * ROWS if STRIPS_DOWN > 1 else 0
        image, channel = plane // CHANNELS, plane % CHANNELS
        has_channel, wanted = channel < CHANNELS, lane < STRIPS_DOWN * OUT_WIDTH
    else:
        # Lanes count through BLOCK_C channels, and then through the columns, the other channels,
        # the rows and the images. A program so has neighbouring columns, which share their inputs.
        lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        y_column = lane // BLOCK_C % OUT_WIDTH
        channel = lane // (BLOCK_C * OUT_WIDTH) % CHANNEL_BLOCKS * BLOCK_C + lane % BLOCK_C
        y_top = lane // (BLOCK_C * OUT_WIDTH * CHANNEL_BLOCKS) % STRIPS_DOWN * ROWS
        image = lane // (BLOCK_C * OUT_WIDTH * CHANNEL_BLOCKS * STRIPS_DOWN)
        has_channel = channel < CHANNELS
        wanted = has_channel & (image < batch)

    # A plane is where the lane's image and channel begin. Its pixels are PIXEL elements apart.
    PIXEL: tl.constexpr = CHANNELS if CHANNELS_LAST else 1
    if CHANNELS_LAST:
        x_plane = image * (HEIGHT * WIDTH * CHANNELS) + channel
        y_plane = image * (OUT_HEIGHT * OUT_WIDTH * CHANNELS) + channel
    else:
        x_plane = (image * CHANNELS + channel) * (HEIGHT * WIDTH)
        y_plane = (image * CHANNELS + channel) * (OUT_HEIGHT * OUT_WIDTH)

    # Triton has no arrays in registers. Tuples of vectors stand in for them.
    bias = tl.load(bias_ptr + channel, has_channel).to(tl.float32)
    sums = (tl.broadcast_to(bias, (BLOCK,)),) * ROWS
    top = y_top * STRIDE_DOWN // SPREAD_DOWN
    for kx in tl.range(KERNEL_WIDTH, loop_unroll_factor=UNROLL):
        column = y_column * STRIDE_RIGHT - LEFT + kx
        has_column = wanted & (column >= 0) & (column < WIDTH * SPREAD_RIGHT)
        if SPREAD_RIGHT > 1:
            has_column &= column % SPREAD_RIGHT == 0
        corner = x_ptr + (x_plane + (top * WIDTH + column // SPREAD_RIGHT) * PIXEL)
        inputs, taps, updated = (), (), ()
        for i in tl.static_range(-ABOVE, (ROWS - 1) * STRIDE_DOWN + KERNEL_HEIGHT - ABOVE):
            row = top + i // SPREAD_DOWN
            inside = has_column & (row >= 0) & (row < HEIGHT)
            value = tl.load(corner + i // SPREAD_DOWN * WIDTH * PIXEL, inside, 0.0)
            inputs += (value.to(tl.float32),)
        for ky in tl.static_range(KERNEL_HEIGHT):  # The weight has the same layout as x.
            tap = TAPS - 1 - ky * KERNEL_WIDTH - kx if FLIPPED else ky * KERNEL_WIDTH + kx
            offset = tap * CHANNELS + channel if CHANNELS_LAST else channel * TAPS + tap
            taps += (tl.load(weight_ptr + offset, has_channel).to(tl.float32),)
        for r in tl.static_range(ROWS):
            total = sums[r]
            for ky in tl.static_range(KERNEL_HEIGHT):
                if (r * STRIDE_DOWN + ky - ABOVE) % SPREAD_DOWN == 0:
                    total += inputs[r * STRIDE_DOWN + ky] * taps[ky]
            updated += (total,)
        sums = updated

    for r in tl.static_range(ROWS):
        offsets = y_plane + ((y_top + r) * OUT_WIDTH + y_column) * PIXEL
        mask = wanted & (y_top + r < OUT_HEIGHT)
        finish_and_store(
            sums[r],
            residual_ptr,
            y_ptr,
            offsets,
            mask,
            ACTIVATION,
            FIRST_ARG,
            SECOND_ARG,
            RESIDUAL_SLOPE,
        )


def strip_axes(layer: Layer, channels_last: bool) -> tuple[Axis, Axis]:
    """Returns the axis that strips run along, and the other one."""
    height, width = height_and_width(layer)
    # A single row in channels last is the same memory as a single column, which strips can use.
    return (width, height) if channels_last and height == Axis() else (height, width)


def _channel_block(layer: Layer) -> int:
    """Returns a divisor of the channels that is whole sectors, and about one line of the cache."""
    channels, size = layer.groups, layer.weight.itemsize
    vector = 16 // size
    blocks = [n for n in range(vector, 2 * _LINE_BYTES // size, vector) if channels % n == 0]
    return min(
        blocks,
        key=lambda n: (n * size % _SECTOR_BYTES > 0) + abs(log(n * size / _LINE_BYTES)),
        default=min(channels, _LINE_BYTES // size),
    )


def as_sliding_strips(layer: Layer, channels_last: bool, rows: int, lanes: int) -> Layer:
    """Returns the layer as computed by this kernel, with `lanes` strips in each thread."""
    require_plain_convolution(layer, may_be_transposed=True)
    batch, channels = layer.input_shape[:2]
    require(layer.is_depthwise, "a depthwise convolution")
    require(max(layer.dilation) == 1, "no dilation")
    down, across = strip_axes(layer, channels_last)
    require(rows % down.spread == 0, "strips of whole strides")
    block_c = _channel_block(layer) if channels_last else 1
    block = _SLIDING_WARPS * _THREADS_IN_WARP * lanes
    strips = blocks_of(down.output_size, rows) * across.output_size  # One channel has this many.
    if not channels_last and round_up(strips, block) <= _MAX_ROUNDING_UP * strips:
        programs_in_plane = blocks_of(strips, block)
        programs = batch * channels * programs_in_plane
    else:
        programs_in_plane = 0
        programs = blocks_of(batch * strips * round_up(channels, block_c), block)
    channel_axis = -1 if channels_last else 0
    loads = ((rows - 1) * down.stride + 2 * down.taps) * across.taps
    return with_kernel(
        layer,
        fuseprof_depthwise_convolution,
        layer.weight.movedim(0, channel_axis).contiguous().movedim(channel_axis, 0),
        channels_last=channels_last,
        programs=programs,
        CHANNELS=channels,
        CHANNELS_LAST=channels_last,
        HEIGHT=down.size,
        WIDTH=across.size,
        OUT_HEIGHT=down.output_size,
        OUT_WIDTH=across.output_size,
        KERNEL_HEIGHT=down.taps,
        KERNEL_WIDTH=across.taps,
        STRIDE_DOWN=down.stride,
        STRIDE_RIGHT=across.stride,
        SPREAD_DOWN=down.spread,
        SPREAD_RIGHT=across.spread,
        ABOVE=down.padding,
        LEFT=across.padding,
        FLIPPED=layer.transposed,
        ROWS=rows,
        BLOCK_C=block_c,
        BLOCK=block,
        PROGRAMS_IN_PLANE=programs_in_plane,
        UNROLL=across.taps if loads <= _MAX_UNROLLED_LOADS else 1,
        num_warps=_SLIDING_WARPS,
        num_stages=1,
    )
