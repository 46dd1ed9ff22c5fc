"""Any convolution in channels last, as a matrix product with a row for each pixel.

The batch and the image's sizes are arguments, so one binary serves every input.

    for each block of pixels, each group and each block of its output channels, in parallel:
        sums = bias
        for each tap, and each block of the group's input channels:
            sums += dot(x[the pixels, moved by the tap; the channels], weight[tap; the channels])
        y[the block] = activation(sums + residual[the block])

A layer with few outputs would spend its time on loading x again for each tap. There a program takes
ROWS such blocks, one below another, and loads each row once for all the taps of a column.

The outputs of a transposed layer fall into phases, by their remainders after division by its
stride. Each phase is an ordinary convolution with some of the taps, so no zero is multiplied.
A depthwise layer multiplies channel by channel, on the ordinary cores.

With a tensor descriptor, a block is part of one row, which the card copies by itself and pads with
zeros. Otherwise a block is a run of pixels through rows and images, which masked loads gather.
"""

from profiler.tuning.kernels.channel_sums import sums_of_blocks
from profiler.tuning.kernels.epilogue import activate, finish_and_store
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


@triton.jit()
def _divide(first: tl.tensor, steps: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Divides `first + steps`, which are one number and a vector of numbers up to 512.

    Returns the quotient in the same form, and the remainder. A card has no instruction for dividing
    integers, and float32 is exact for such small ones.
    """
    place = first % size + steps
    few = ((place.to(tl.float32) + 0.5) * (1.0 / size)).to(tl.int32)
    carried = tl.where(size > 512, (place >= size).to(tl.int32), few)
    return first // size, carried, place - carried * size


@triton.jit()
def _is_below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns whether 0 <= index < size, in one comparison."""
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32) < size


@triton.jit(do_not_specialize=SIZES)
def fuseprof_general_convolution(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_tiles: tl.tensor,  # This is the descriptor, if there is one.
    later_parts: tl.tuple,  # If x is the first part of a concatenation, these are the others.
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
    DEPTHWISE: tl.constexpr,  # Such a layer counts as one group.
    PART_STARTS: tl.constexpr,  # These are the later parts' first channels, and then CHANNELS.
    TRANSPOSED: tl.constexpr,
    HAS_DEPTH: tl.constexpr,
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
    ROWS: tl.constexpr,  # They lie DILATION_H apart.
    BLOCK_M: tl.constexpr,  # These are pixels, output channels and input channels.
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_HUGE: tl.constexpr,  # Its tensors need indices of 64 bits.
    SHUFFLE: tl.constexpr,  # A pixel's outputs are stored as so many rows of so many pixels.
    INPUT_ACTIVATION: tl.constexpr,
    INPUT_FIRST_ARG: tl.constexpr,
    INPUT_SECOND_ARG: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr = 1.0,
    sums_ptr: tl.tensor = None,  # A norm's sums go here. Each block then stays within one image.
) -> None:
    """Computes BLOCK_N channels of ROWS blocks of one phase's pixels."""
    BLOCKS_N: tl.constexpr = (OUT_CHANNELS + BLOCK_N - 1) // BLOCK_N
    BLOCKS_K: tl.constexpr = 1 if DEPTHWISE else (CHANNELS + BLOCK_K - 1) // BLOCK_K
    COLUMN: tl.constexpr = TAPS_H if ROWS > 1 else 1  # One step takes this many taps.
    STEPS_D: tl.constexpr = (TAPS_D + TAP_STEP_D - 1) // TAP_STEP_D
    STEPS_H: tl.constexpr = (TAPS_H + TAP_STEP_H - 1) // TAP_STEP_H // COLUMN
    STEPS_W: tl.constexpr = (TAPS_W + TAP_STEP_W - 1) // TAP_STEP_W
    TAPS: tl.constexpr = TAPS_D * TAPS_H * TAPS_W

    # Neighbouring programs have the same pixels, so that their inputs stay in the cache.
    block = tl.program_id(0).to(tl.int64 if IS_HUGE else tl.int32)
    first_n, block = block % BLOCKS_N * BLOCK_N, block // BLOCKS_N
    phase_w, block = block % PHASES_W, block // PHASES_W
    phase_h, block = block % PHASES_H, block // PHASES_H
    phase_d, block = block % PHASES_D, block // PHASES_D
    group, block = block % GROUPS, block // GROUPS

    # Each pixel has an image, and a plane, a row and a column within its phase.
    planes = (out_depth + PHASES_D - 1) // PHASES_D if HAS_DEPTH else 1
    rows, columns = (out_height + PHASES_H - 1) // PHASES_H, (out_width + PHASES_W - 1) // PHASES_W
    if ROWS > 1:
        rows = (rows + ROWS * DILATION_H - 1) // (ROWS * DILATION_H) * DILATION_H
    m, n = tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
    if x_tiles is not None:
        across = (columns + BLOCK_M - 1) // BLOCK_M
        left, row, outer = block % across * BLOCK_M, block // across % rows, block // across // rows
        image, plane, column = outer // planes, outer % planes, left + m
    else:
        first = block * BLOCK_M
        if sums_ptr is not None:
            in_image = (planes * rows * columns + BLOCK_M - 1) // BLOCK_M
            first = block % in_image * BLOCK_M
        outer, carried, column = _divide(first, m, columns)
        outer, carried, row = _divide(outer, carried, rows)
        if HAS_DEPTH:
            outer, carried, plane = _divide(outer, carried, planes)
        else:
            plane = 0
        image = outer + carried
        if sums_ptr is not None:
            image = tl.where(image == 0, block // in_image, batch)
    if ROWS > 1:
        row = row // DILATION_H * (ROWS * DILATION_H) + row % DILATION_H
    corner = (image * depth + plane * STRIDE_D) * height + row * STRIDE_H
    corner = corner * width + column * STRIDE_W

    first_d = _first_tap(phase_d, TAPS_D, PADDING_D, DILATION_D, PHASES_D, TAP_STEP_D)
    first_h = _first_tap(phase_h, TAPS_H, PADDING_H, DILATION_H, PHASES_H, TAP_STEP_H)
    first_w = _first_tap(phase_w, TAPS_W, PADDING_W, DILATION_W, PHASES_W, TAP_STEP_W)
    has_channel = (n < OUT_CHANNELS) | (OUT_CHANNELS % BLOCK_N == 0)
    sums = (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),) * ROWS
    for step in range(STEPS_D * STEPS_H * STEPS_W * BLOCKS_K):
        start, taps = first_n if DEPTHWISE else step % BLOCKS_K * BLOCK_K, step // BLOCKS_K
        tap_w = first_w + taps % STEPS_W * TAP_STEP_W
        tap_h = first_h + taps // STEPS_W % STEPS_H * TAP_STEP_H
        tap_d = first_d + taps // (STEPS_W * STEPS_H) * TAP_STEP_D
        has_tap = (tap_d < TAPS_D) & (tap_h < TAPS_H) & (tap_w < TAPS_W) | (not TRANSPOSED)
        back_by = _shift(phase_d, tap_d, PADDING_D, DILATION_D, PHASES_D, TRANSPOSED)
        down_by = _shift(phase_h, tap_h, PADDING_H, DILATION_H, PHASES_H, TRANSPOSED)
        right_by = _shift(phase_w, tap_w, PADDING_W, DILATION_W, PHASES_W, TRANSPOSED)
        d, k = plane * STRIDE_D + back_by, start + tl.arange(0, BLOCK_K)
        has_input = (k < CHANNELS) | (CHANNELS % BLOCK_K == 0)

        if x_tiles is None:
            inside = has_tap & (image < batch)
            if HAS_DEPTH and (TRANSPOSED or PADDING_D > 0):
                inside &= _is_below(d, depth)
            if TRANSPOSED or PADDING_W > 0:
                inside &= _is_below(column * STRIDE_W + right_by, width)
            source, pitch = x_ptr + group * CHANNELS, GROUPS * CHANNELS
            if later_parts is not None:
                pitch = PART_STARTS[0]
                for part in tl.static_range(len(later_parts)):
                    is_reached = start >= PART_STARTS[part]
                    source = tl.where(is_reached, later_parts[part] - PART_STARTS[part], source)
                    pitch = tl.where(is_reached, PART_STARTS[part + 1] - PART_STARTS[part], pitch)
            at = corner + ((back_by * height + down_by) * width + right_by)
        inputs, weights, updated = (), (), ()
        for i in tl.static_range(ROWS + COLUMN - 1):
            h = row * STRIDE_H + (down_by + i * DILATION_H)
            if x_tiles is not None:
                # A tap that the phase lacks reads beyond the batch, where there are only zeros.
                which = tl.where(has_tap, image, batch)
                x = x_tiles.load([which, d, h, left + right_by, group * CHANNELS + start])
                x = x.reshape(BLOCK_M, BLOCK_K)
            else:
                has_row = inside
                if TRANSPOSED or PADDING_H > 0 or ROWS > 1:
                    has_row &= _is_below(h, height)
                offsets = (at + i * DILATION_H * width)[:, None] * pitch + k[None, :]
                x = tl.load(source + offsets, has_row[:, None] & has_input[None, :], 0.0)
            if INPUT_ACTIVATION != "":
                y = activate(x.to(tl.float32), INPUT_ACTIVATION, INPUT_FIRST_ARG, INPUT_SECOND_ARG)
                x = y.to(x.dtype)
            inputs += (x,)
        for i in tl.static_range(COLUMN):
            tap = (tap_d * TAPS_H + tap_h + i) * TAPS_W + tap_w
            if DEPTHWISE:
                weights += (tl.load(weight_ptr + tap * CHANNELS + n, has_channel & has_tap, 0.0),)
            else:
                if TRANSPOSED:  # Its weight has the input channels first.
                    offsets = ((group * CHANNELS + k[:, None]) * TAPS + tap) * OUT_CHANNELS
                    offsets += n[None, :]
                else:
                    offsets = ((group * OUT_CHANNELS + n[None, :]) * TAPS + tap) * CHANNELS
                    offsets += k[:, None]
                has_weight = has_input[:, None] & has_channel[None, :] & has_tap
                weights += (tl.load(weight_ptr + offsets, has_weight, 0.0),)

        for r in tl.static_range(ROWS):
            total = sums[r]
            for i in tl.static_range(COLUMN):
                if DEPTHWISE:
                    total += inputs[r + i].to(tl.float32) * weights[i].to(tl.float32)[None, :]
                else:
                    total = tl.dot(inputs[r + i], weights[i], total, input_precision=PRECISION)
            updated += (total,)
        sums = updated

    channel = group * OUT_CHANNELS + n
    bias = tl.zeros((BLOCK_N,), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channel, has_channel).to(tl.float32)
    RUN: tl.constexpr = GROUPS * OUT_CHANNELS // SHUFFLE  # So many of them are stored in one row.
    if SHUFFLE > 1:
        channel = channel // RUN * out_width * RUN + channel % RUN
    out_d, out_w = plane * PHASES_D + phase_d, column * PHASES_W + phase_w
    has_column = (image < batch) & (out_d < out_depth) & (out_w < out_width)
    stored, has_pixel = (), ()
    for r in tl.static_range(ROWS):
        out_h = row * PHASES_H + phase_h + r * DILATION_H
        pixels = ((image * out_depth + out_d) * out_height + out_h) * SHUFFLE * out_width + out_w
        has_pixel += (has_column & (out_h < out_height),)
        y = finish_and_store(
            sums[r] + bias[None, :],
            residual_ptr,
            y_ptr,
            pixels[:, None] * RUN + channel[None, :],
            has_pixel[r][:, None] & has_channel[None, :],
            ACTIVATION,
            FIRST_ARG,
            SECOND_ARG,
            RESIDUAL_SLOPE,
        )
        stored += (y,)
    if sums_ptr is not None:
        own = ((block * PHASES_D + phase_d) * PHASES_H + phase_h) * PHASES_W + phase_w
        total, squares = sums_of_blocks(stored, has_pixel)
        tl.store(sums_ptr + 2 * own * RUN + channel, total, has_channel)
        tl.store(sums_ptr + (2 * own + 1) * RUN + channel, squares, has_channel)
