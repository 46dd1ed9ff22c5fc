"""A dense or grouped convolution in channels last, as a matrix product with a row for each pixel.

The batch and the image's sizes are arguments, so one binary serves every input.

    for each block of pixels, each group and each block of its output channels, in parallel:
        sums = bias
        for each tap, and each block of the group's input channels:
            sums += dot(x[the pixels, moved by the tap; the channels], weight[tap; the channels])
        y[the block] = activation(sums + residual[the block])

The outputs of a transposed layer fall into phases, by their remainders after division by its
stride. Each phase is an ordinary convolution with some of the taps, so no zero is multiplied.

With a tensor descriptor, a block is a rectangle of one image, which the card copies by itself and
pads with zeros. Otherwise a block is a run of pixels, which masked loads gather.
"""

from profiler.tuning.kernels.epilogue import finish_and_store
from profiler.tuning.kernels.language import tl, triton

SIZES = ["batch", "depth", "height", "width", "out_depth", "out_height", "out_width"]


@triton.jit()
def _first_tap(
    phase: tl.tensor,
    TAPS: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    PHASES: tl.constexpr,
    TAP_STEP: tl.constexpr,
) -> tl.tensor:
    """Returns the first tap that reaches this phase, or TAPS if none does."""
    first = phase * 0
    if PHASES > 1:
        first += TAPS
        for tap in tl.static_range(TAP_STEP):
            first = tl.where((phase + PADDING - tap * DILATION) % PHASES == 0, tap, first)
    return first


@triton.jit()
def _shift(
    phase: tl.tensor,
    tap: tl.tensor,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    PHASES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Returns how far from its pixel a tap reads. The division leaves no remainder."""
    shift = tap * DILATION - PADDING
    if TRANSPOSED:
        shift = (phase - shift) // PHASES
    return shift


@triton.jit(do_not_specialize=SIZES)
def fuseprof_general_convolution(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_tiles: tl.tensor,  # This is the descriptor, if there is one.
    batch: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,  # These two are for one group.
    OUT_CHANNELS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TAPS_D: tl.constexpr,
    TAPS_H: tl.constexpr,
    TAPS_W: tl.constexpr,
    STRIDE_D: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    PADDING_D: tl.constexpr,
    PADDING_H: tl.constexpr,
    PADDING_W: tl.constexpr,
    DILATION_D: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    PHASES_D: tl.constexpr,
    PHASES_H: tl.constexpr,
    PHASES_W: tl.constexpr,
    TAP_STEP_D: tl.constexpr,  # One phase's taps lie this far apart.
    TAP_STEP_H: tl.constexpr,
    TAP_STEP_W: tl.constexpr,
    BLOCK_H: tl.constexpr,  # A block has BLOCK_H × BLOCK_W pixels.
    BLOCK_W: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
) -> None:
    """Computes BLOCK_N channels of one block of one phase's pixels."""
    BLOCK_M: tl.constexpr = BLOCK_H * BLOCK_W
    BLOCKS_N: tl.constexpr = (OUT_CHANNELS + BLOCK_N - 1) // BLOCK_N
    BLOCKS_K: tl.constexpr = (CHANNELS + BLOCK_K - 1) // BLOCK_K
    STEPS_D: tl.constexpr = (TAPS_D + TAP_STEP_D - 1) // TAP_STEP_D
    STEPS_H: tl.constexpr = (TAPS_H + TAP_STEP_H - 1) // TAP_STEP_H
    STEPS_W: tl.constexpr = (TAPS_W + TAP_STEP_W - 1) // TAP_STEP_W
    TAPS: tl.constexpr = TAPS_D * TAPS_H * TAPS_W

    # Neighbouring programs have the same pixels, so that their inputs stay in the cache.
    block = tl.program_id(0)
    n, block = block % BLOCKS_N * BLOCK_N + tl.arange(0, BLOCK_N), block // BLOCKS_N
    phase_w, block = block % PHASES_W, block // PHASES_W
    phase_h, block = block % PHASES_H, block // PHASES_H
    phase_d, block = block % PHASES_D, block // PHASES_D
    group, block = block % GROUPS, block // GROUPS

    # Each pixel has an image, and a plane, a row and a column within its phase.
    planes = (out_depth + PHASES_D - 1) // PHASES_D
    rows, columns = (out_height + PHASES_H - 1) // PHASES_H, (out_width + PHASES_W - 1) // PHASES_W
    m = tl.arange(0, BLOCK_M)
    if x_tiles is not None:
        across, down = (columns + BLOCK_W - 1) // BLOCK_W, (rows + BLOCK_H - 1) // BLOCK_H
        left, top = block % across * BLOCK_W, block // across % down * BLOCK_H
        row, column, outer = top + m // BLOCK_W, left + m % BLOCK_W, block // (across * down)
    else:
        pixel = block * BLOCK_M + m
        row, column, outer = pixel // columns % rows, pixel % columns, pixel // (columns * rows)
    image, plane = outer // planes, outer % planes

    first_d = _first_tap(phase_d, TAPS_D, PADDING_D, DILATION_D, PHASES_D, TAP_STEP_D)
    first_h = _first_tap(phase_h, TAPS_H, PADDING_H, DILATION_H, PHASES_H, TAP_STEP_H)
    first_w = _first_tap(phase_w, TAPS_W, PADDING_W, DILATION_W, PHASES_W, TAP_STEP_W)
    has_channel = n < OUT_CHANNELS
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS_D * STEPS_H * STEPS_W * BLOCKS_K):
        start, taps = step % BLOCKS_K * BLOCK_K, step // BLOCKS_K
        tap_w = first_w + taps % STEPS_W * TAP_STEP_W
        tap_h = first_h + taps // STEPS_W % STEPS_H * TAP_STEP_H
        tap_d = first_d + taps // (STEPS_W * STEPS_H) * TAP_STEP_D
        has_tap = (tap_d < TAPS_D) & (tap_h < TAPS_H) & (tap_w < TAPS_W)
        d = plane * STRIDE_D + _shift(phase_d, tap_d, PADDING_D, DILATION_D, PHASES_D, TRANSPOSED)
        down_by = _shift(phase_h, tap_h, PADDING_H, DILATION_H, PHASES_H, TRANSPOSED)
        right_by = _shift(phase_w, tap_w, PADDING_W, DILATION_W, PHASES_W, TRANSPOSED)
        k = start + tl.arange(0, BLOCK_K)
        has_input = k < CHANNELS
        if x_tiles is not None:
            # A tap that the phase lacks reads beyond the batch, where there are only zeros.
            corner = tl.where(has_tap, image, batch), d, top + down_by, left + right_by
            x = x_tiles.load([corner[0], corner[1], corner[2], corner[3], group * CHANNELS + start])
            x = x.reshape(BLOCK_M, BLOCK_K)
        else:
            h, w = row * STRIDE_H + down_by, column * STRIDE_W + right_by
            inside = (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
            inside &= has_tap & (image < batch)
            at = ((((image * depth + d) * height + h) * width + w) * GROUPS + group) * CHANNELS
            x = tl.load(x_ptr + at[:, None] + k[None, :], inside[:, None] & has_input[None, :], 0.0)
        tap = (tap_d * TAPS_H + tap_h) * TAPS_W + tap_w
        if TRANSPOSED:  # Its weight has the input channels first.
            in_weight = ((group * CHANNELS + k[:, None]) * TAPS + tap) * OUT_CHANNELS + n[None, :]
        else:
            in_weight = ((group * OUT_CHANNELS + n[None, :]) * TAPS + tap) * CHANNELS + k[:, None]
        has_weight = has_input[:, None] & has_channel[None, :] & has_tap
        weight = tl.load(weight_ptr + in_weight, has_weight, 0.0)
        sums = tl.dot(x, weight, sums, input_precision=PRECISION)

    channel = group * OUT_CHANNELS + n
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + channel, has_channel).to(tl.float32)[None, :]
    out_d, out_h = plane * PHASES_D + phase_d, row * PHASES_H + phase_h
    out_w = column * PHASES_W + phase_w
    has_pixel = (image < batch) & (out_d < out_depth) & (out_h < out_height) & (out_w < out_width)
    pixels = ((image * out_depth + out_d) * out_height + out_h) * out_width + out_w
    offsets = pixels[:, None] * (GROUPS * OUT_CHANNELS) + channel[None, :]
    mask = has_pixel[:, None] & has_channel[None, :]
    finish_and_store(sums, residual_ptr, y_ptr, offsets, mask, ACTIVATION, FIRST_ARG, SECOND_ARG)
