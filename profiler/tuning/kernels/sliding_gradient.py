"""The weight gradient of a depthwise layer with a small kernel, on the ordinary cores.

Each lane takes strips of ROWS outputs, one above another, and keeps a sum for every tap:

    for each channel and each of SHARES shares of its strips, in parallel:
        for each strip of the share:
            for kx in range(KERNEL_WIDTH):
                inputs = the column of x that lies under column kx of the kernel
                for ky in range(KERNEL_HEIGHT), r in range(ROWS):
                    sums[ky, kx] += grad[r] * inputs[r * STRIDE_DOWN + ky]
        result[share, channel] = sums, added up over the lanes
"""

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.geometry import blocks_of, height_and_width, power_of_two
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.weight_gradient import require_depthwise_gradient, with_gradient_kernel
from profiler.tuning.layer import Layer

_GRADIENT_THREADS, _PROGRAMS_PER_MULTIPROCESSOR = 128, 16


@triton.jit()
def fuseprof_sliding_conv_weight_backward(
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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums one share of one channel."""
    STRIPS_DOWN: tl.constexpr = (OUT_HEIGHT + ROWS - 1) // ROWS
    TAPS: tl.constexpr = KERNEL_HEIGHT * KERNEL_WIDTH
    channel, share = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES
    sums = (tl.zeros((BLOCK,), tl.float32),) * TAPS  # These go down the kernel's columns.
    for start in range(share * BLOCK, BATCH * STRIPS_DOWN * OUT_WIDTH, SHARES * BLOCK):
        # Lanes count through the columns, the rows and the images.
        lane = start + tl.arange(0, BLOCK)
        y_column, y_top = lane % OUT_WIDTH, lane // OUT_WIDTH % STRIPS_DOWN * ROWS
        image = lane // (OUT_WIDTH * STRIPS_DOWN)
        plane, wanted = image * CHANNELS + channel, image < BATCH
        first = grad_ptr + ((plane * OUT_HEIGHT + y_top) * OUT_WIDTH + y_column)
        grads, updated = (), ()
        for r in tl.static_range(ROWS):
            value = tl.load(first + r * OUT_WIDTH, wanted & (y_top + r < OUT_HEIGHT), 0.0)
            grads += (value.to(tl.float32),)

        top, left = y_top * STRIDE_DOWN - ABOVE, y_column * STRIDE_RIGHT - LEFT
        corner = x_ptr + ((plane * HEIGHT + top) * WIDTH + left)
        for kx in tl.static_range(KERNEL_WIDTH):
            has_column, inputs = wanted & (left + kx >= 0) & (left + kx < WIDTH), ()
            for i in tl.static_range((ROWS - 1) * STRIDE_DOWN + KERNEL_HEIGHT):
                inside = has_column & (top + i >= 0) & (top + i < HEIGHT)
                inputs += (tl.load(corner + (i * WIDTH + kx), inside, 0.0).to(tl.float32),)
            for ky in tl.static_range(KERNEL_HEIGHT):
                total = sums[kx * KERNEL_HEIGHT + ky]
                for r in tl.static_range(ROWS):
                    total += grads[r] * inputs[r * STRIDE_DOWN + ky]
                updated += (total,)
        sums = updated

    sums_ptr += (share * CHANNELS + channel) * TAPS
    for t in tl.static_range(TAPS):
        tl.store(sums_ptr + t % KERNEL_HEIGHT * KERNEL_WIDTH + t // KERNEL_HEIGHT, tl.sum(sums[t]))


def as_sliding_gradient(layer: Layer, rows: int, lanes: int) -> Layer:
    """Returns a layer that computes the weight gradient, with `lanes` strips in each thread."""
    require_depthwise_gradient(layer)
    down, across = height_and_width(layer)
    strips = layer.input_shape[0] * blocks_of(down.output_size, rows) * across.output_size
    block = min(_GRADIENT_THREADS * lanes, max(power_of_two(strips), 32))
    enough = _PROGRAMS_PER_MULTIPROCESSOR * card_of(layer.weight.device).multiprocessors // lanes
    shares = min(max(enough // layer.groups, 1), blocks_of(strips, block))
    return with_gradient_kernel(
        layer,
        fuseprof_sliding_conv_weight_backward,
        shares,
        programs=layer.groups * shares,
        ROWS=rows,
        BLOCK=block,
        num_warps=min(block, _GRADIENT_THREADS) // 32,
        num_stages=1,
    )
