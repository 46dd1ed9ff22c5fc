"""A 1×1 convolution in channels last, which is a matrix product with a row for each pixel.

cuDNN fuses no activation but relu, so the usual pass for the bias and the activation costs more
than the product does.

    for each block of BLOCK_M pixels and BLOCK_N output channels, in parallel:
        sums = bias + the sum over k of dot(x[pixels, k : k + BLOCK_K], weight[k : k + BLOCK_K])
        y[the block] = activation(sums + residual[the block])
"""

from math import prod

from profiler.tuning.kernels.epilogue import finish_and_store
from profiler.tuning.kernels.geometry import blocks_of, power_of_two
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import (
    MIN_DOT_SIZE,
    dot_precision,
    require_plain_convolution,
    with_kernel,
)
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require


@triton.jit(do_not_specialize=["batch"])
def fuseprof_pointwise_convolution(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    batch: tl.tensor,
    PIXELS: tl.constexpr,  # One image has this many.
    CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr = 1.0,
) -> None:
    """Computes BLOCK_N channels of BLOCK_M pixels."""
    # Neighbouring programs have the same pixels, so that their inputs stay in the cache.
    BLOCKS_ACROSS: tl.constexpr = (OUT_CHANNELS + BLOCK_N - 1) // BLOCK_N
    pixel = (tl.program_id(0) // BLOCKS_ACROSS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = (tl.program_id(0) % BLOCKS_ACROSS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    has_pixel, has_channel = pixel < batch * PIXELS, n < OUT_CHANNELS
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, CHANNELS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        has_input = k < CHANNELS
        x = tl.load(x_ptr + pixel * CHANNELS + k[None, :], has_pixel & has_input[None, :], 0.0)
        w = tl.load(weight_ptr + n * CHANNELS + k[:, None], has_channel & has_input[:, None], 0.0)
        sums = tl.dot(x, w, sums, input_precision=PRECISION)
    sums += tl.load(bias_ptr + n, has_channel).to(tl.float32)
    offsets, mask = pixel * OUT_CHANNELS + n, has_pixel & has_channel
    finish_and_store(
        sums, residual_ptr, y_ptr, offsets, mask, ACTIVATION, FIRST_ARG, SECOND_ARG, RESIDUAL_SLOPE
    )


def is_pointwise(layer: Layer) -> bool:
    """Returns whether each output pixel comes from the same input pixel alone."""
    sizes = *layer.weight.shape[2:], *layer.stride, layer.groups
    return max(sizes) == 1 and not (any(layer.padding) or layer.transposed)


def as_pointwise_product(layer: Layer, block_pixels: int, block_channels: int) -> Layer:
    """Returns the layer as computed by this kernel, with such a block in each program."""
    require_plain_convolution(layer)
    require(is_pointwise(layer), "a 1×1 convolution with one group")
    (batch, channels, *sizes), out_channels = layer.input_shape, layer.output_shape[1]
    step = min(max(power_of_two(channels), MIN_DOT_SIZE), 128 // layer.weight.itemsize)
    rest, stages = channels % step if channels > step else 0, 3
    if 0 < rest <= step // 2:  # Shorter steps then waste less.
        step, stages = step // 2, 4
    elif rest and channels < 2 * step:  # One step then loads whole pixels, and splits no sector.
        step, stages = 2 * step, 1
    blocks = blocks_of(batch * prod(sizes), block_pixels), blocks_of(out_channels, block_channels)
    return with_kernel(
        layer,
        fuseprof_pointwise_convolution,
        layer.weight.contiguous(),
        channels_last=True,
        programs=prod(blocks),
        PIXELS=prod(sizes),
        CHANNELS=channels,
        OUT_CHANNELS=out_channels,
        BLOCK_M=block_pixels,
        BLOCK_N=block_channels,
        BLOCK_K=step,
        PRECISION=dot_precision(),
        num_warps=4,
        num_stages=stages,
    )
