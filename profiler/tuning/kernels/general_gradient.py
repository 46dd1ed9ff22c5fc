"""The weight gradient of a dense or grouped layer in channels last, as a matrix product.

A window is all that one output pixel reads: each tap of each of its group's input channels. Taking
several taps at once fills the tensor cores, however few channels there are.

    for each group, each block of the window and of the outputs, and each share, in parallel:
        for each block of the share's pixels:
            sums += dot(x[the pixels' windows].T, grad[the pixels])
        result[share, the block] = sums
"""

from math import prod

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.geometry import blocks_of, power_of_two
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import (
    MIN_DOT_SIZE,
    dot_precision,
    require_kernel_dtype,
    require_kernel_sizes,
)
from profiler.tuning.kernels.weight_gradient import with_gradient_launch
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_MAX_BLOCK_OUTPUTS, _STEP_BYTES, _PROGRAMS_PER_MULTIPROCESSOR = 64, 128, 2
_MIN_STEPS = 8  # A shorter share would spend its time on storing its sums.


@triton.jit()
def fuseprof_general_conv_weight_backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    PIXELS: tl.constexpr,  # These are the output's, in the whole batch.
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,  # These three are for one group.
    OUT_CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    SIZES: tl.constexpr,  # These six have an entry for each axis, the innermost first.
    OUT_SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr,  # These are elements of the window, output channels and pixels.
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums one share of one block of one group."""
    BLOCKS_M: tl.constexpr = (WINDOW + BLOCK_M - 1) // BLOCK_M
    BLOCKS_N: tl.constexpr = (OUT_CHANNELS + BLOCK_N - 1) // BLOCK_N
    # Neighbouring programs have the same pixels, so that those stay in the cache.
    block = tl.program_id(0)
    m, block = block % BLOCKS_M * BLOCK_M + tl.arange(0, BLOCK_M), block // BLOCKS_M
    n, block = block % BLOCKS_N * BLOCK_N + tl.arange(0, BLOCK_N), block // BLOCKS_N
    group, share = block % GROUPS, block // GROUPS
    channel, output = group * CHANNELS + m % CHANNELS, group * OUT_CHANNELS + n

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(share * BLOCK_K, PIXELS, SHARES * BLOCK_K):
        pixel = start + tl.arange(0, BLOCK_K)
        inside = (pixel < PIXELS)[:, None] & (m < WINDOW)[None, :]
        outer, tap, pitch = pixel, m // CHANNELS, GROUPS * CHANNELS
        corner, within = tl.zeros_like(pixel), channel
        for axis in tl.static_range(len(SIZES)):
            first = outer % OUT_SIZES[axis] * STRIDE[axis] - PADDING[axis]
            moved = tap % TAPS[axis] * DILATION[axis]
            if PADDING[axis] > 0:
                inside &= (first[:, None] + moved[None, :]).to(tl.uint32) < SIZES[axis]
            corner, within = corner + first * pitch, within + moved * pitch
            outer, tap, pitch = outer // OUT_SIZES[axis], tap // TAPS[axis], pitch * SIZES[axis]
        x = tl.load(x_ptr + ((corner + outer * pitch)[:, None] + within[None, :]), inside, 0.0)
        offsets = pixel[:, None] * (GROUPS * OUT_CHANNELS) + output[None, :]
        has_grad = (pixel < PIXELS)[:, None] & (n < OUT_CHANNELS)[None, :]
        grad = tl.load(grad_ptr + offsets, has_grad, 0.0)
        sums = tl.dot(tl.trans(x), grad, sums, input_precision=PRECISION)

    offsets = (share * GROUPS * OUT_CHANNELS + output[None, :]) * WINDOW + m[:, None]
    tl.store(sums_ptr + offsets, sums, (m < WINDOW)[:, None] & (n < OUT_CHANNELS)[None, :])


def as_general_gradient(layer: Layer, window_block: int) -> Layer:
    """Returns a layer that computes the weight gradient, with this much of a window at a time."""
    require_kernel_dtype(layer)
    require(not layer.transposed, "a convolution that is not transposed")
    outputs, window = layer.output_shape[1] // layer.groups, prod(layer.weight.shape[1:])
    channels = min(max(power_of_two(outputs), MIN_DOT_SIZE), _MAX_BLOCK_OUTPUTS)
    blocks = layer.groups * blocks_of(window, window_block) * blocks_of(outputs, channels)
    pixels = layer.output_shape[0] * prod(layer.output_shape[2:])
    card, step = card_of(layer.weight.device), _STEP_BYTES // layer.weight.itemsize
    room = card.shared_bytes // _PROGRAMS_PER_MULTIPROCESSOR
    enough = _PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors
    shares = max(min(enough // blocks, pixels // (_MIN_STEPS * step)), 1)
    require_kernel_sizes(layer, shares * layer.weight.numel())
    axes = {
        "SIZES": layer.input_shape[2:],
        "OUT_SIZES": layer.output_shape[2:],
        "TAPS": layer.weight.shape[2:],
        "STRIDE": layer.stride,
        "PADDING": layer.padding,
        "DILATION": layer.dilation,
    }
    constants = {
        "PIXELS": pixels,
        "GROUPS": layer.groups,
        "CHANNELS": layer.weight.size(1),
        "OUT_CHANNELS": outputs,
        "WINDOW": window,
        **{name: tuple(reversed(it)) for name, it in axes.items()},
        "SHARES": shares,
        "BLOCK_M": window_block,
        "BLOCK_N": channels,
        "BLOCK_K": step,
        "PRECISION": dot_precision(),
        "num_warps": 4 if window_block <= 128 else 8,
        "num_stages": min(max(room // ((window_block + channels) * _STEP_BYTES), 2), 4),
    }
    kernel = fuseprof_general_conv_weight_backward
    return with_gradient_launch(layer, kernel, blocks * shares, constants, channels_last=True)
