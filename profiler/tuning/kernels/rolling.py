"""A convolution that rolls down the image on the tensor cores, and loads each input row once.

A strip is a few neighbouring columns of the output, and is one row of a matrix product. It keeps a
slot of sums for each output row that is under way. One step multiplies the strip's inputs in the
next row by a banded weight, which has a block of columns for each slot and stays in shared memory:

    for each block of BLOCK_M strips of one group, in parallel:
        slots[0 … SLOTS - 1] = 0
        for each row of the input that the strips read:
            slots += dot(each strip's inputs in that row, band[group])
            y[the row that is now complete] = activation(slots[0] + bias + residual)
            slots = slots[1:] + [0]

So no zero is multiplied along the height. With a stride, a step takes that many input rows.
A depthwise layer is contiguous. Any other is in channels last, where its groups share each pixel.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch.nn.functional as F

from profiler.tuning.kernels.bands import Window, banded_weight, window_across
from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.channel_sums import around_zero
from profiler.tuning.kernels.epilogue import finish_and_store
from profiler.tuning.kernels.geometry import Axis, blocks_of, height_and_width, power_of_two
from profiler.tuning.kernels.language import tl, triton
from profiler.tuning.kernels.launch import (
    MIN_DOT_SIZE,
    KernelCall,
    dot_precision,
    require_plain_convolution,
    with_kernel,
    with_kernel_launch,
)
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import require

_MIN_SLOT_WIDTH = 8  # With this many columns, a slot moves within each thread's own registers.
_MAX_SUMS, _MAX_STEP_DEPTH = 256, 256  # These are a strip's sums, and its inputs in one step.
_AXES = "HEIGHT", "WIDTH"
_SMALL_PRODUCT = 64  # A second product costs more than padding one to this many columns.
# The cost model counts clock cycles. These figures are fitted to an H100.
_PRODUCT_BYTES_PER_CYCLE, _LOADED_BYTES_PER_CYCLE, _STEP_CYCLES, _STARTING_STEPS = 4096, 50, 700, 3


@triton.jit()
def _split_slots(matrix: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Cuts a matrix into slots of WIDTH columns. Triton can only split a last axis of size 2."""
    if matrix.shape[1] == WIDTH:
        slots = (matrix,)
    else:
        halves = matrix.reshape(matrix.shape[0], 2, matrix.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        slots = _split_slots(left, WIDTH) + _split_slots(right, WIDTH)
    return slots


@triton.jit()
def _join_slots(slots: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Puts COUNT slots side by side."""
    if COUNT == 1:
        matrix = slots[FIRST]
    else:
        left = _join_slots(slots, FIRST, COUNT // 2)
        right = _join_slots(slots, FIRST + COUNT // 2, COUNT // 2)
        matrix = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return matrix


@triton.jit()
def _spread(
    k: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, SHARING: tl.constexpr
) -> tl.tensor:
    """Returns how far element k % WIDTH lies from the first, where other groups lie in between.

    Triton would not see that a remainder's remainders are neighbours, and load them one by one.
    """
    return k // CHANNELS % (WIDTH // CHANNELS) * (SHARING * CHANNELS) + k % CHANNELS


@triton.jit(do_not_specialize=["batch"])
def fuseprof_rolling_convolution(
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
    STRIP_HEIGHT: tl.constexpr,
    STRIP_WIDTH: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,  # A strip reads this much of each input row.
    STEP_DOWN: tl.constexpr,
    STEP_RIGHT: tl.constexpr,  # The windows of neighbouring strips are this far apart.
    ABOVE: tl.constexpr,  # The first window starts this far outside the input.
    LEFT: tl.constexpr,
    SLOTS: tl.constexpr,
    FIRST_STEP: tl.constexpr,  # Earlier steps would read only padding.
    # Triton's sizes are powers of two. So a step's inputs are cut into pieces and the slots into
    # parts, and these are their bounds.
    INPUT_CUTS: tl.constexpr,
    SLOT_CUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SLOT_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FIRST_ARG: tl.constexpr,
    SECOND_ARG: tl.constexpr,
    RESIDUAL_SLOPE: tl.constexpr = 1.0,
    SHARING: tl.constexpr = 1,  # So many groups share each pixel, with so many input channels each.
    CHANNELS: tl.constexpr = 1,
    sums_ptr: tl.tensor = None,  # A norm's sums go here. Each block then stays within one image.
) -> None:
    """Computes BLOCK_M strips of one group."""
    STRIPS_DOWN: tl.constexpr = (OUT_HEIGHT + STRIP_HEIGHT - 1) // STRIP_HEIGHT
    STRIPS_ACROSS: tl.constexpr = (OUT_WIDTH + STRIP_WIDTH - 1) // STRIP_WIDTH
    PIECES: tl.constexpr = len(INPUT_CUTS) - 1
    PARTS: tl.constexpr = len(SLOT_CUTS) - 1
    blocks = tl.cdiv(batch * (STRIPS_DOWN * STRIPS_ACROSS), BLOCK_M)
    group = tl.program_id(0) // blocks
    # The strips of all images are numbered in reading order.
    strip = (tl.program_id(0) % blocks * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    if sums_ptr is not None:
        IN_IMAGE: tl.constexpr = (STRIPS_DOWN * STRIPS_ACROSS + BLOCK_M - 1) // BLOCK_M
        group, strip = 0, (tl.program_id(0) % IN_IMAGE * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    across, y_top = strip % STRIPS_ACROSS, strip // STRIPS_ACROSS % STRIPS_DOWN * STRIP_HEIGHT
    image = strip // (STRIPS_DOWN * STRIPS_ACROSS)
    if sums_ptr is not None:
        image = tl.where(image == 0, tl.program_id(0) // IN_IMAGE, batch)
    plane = image * GROUPS + group
    if SHARING > 1:
        plane, x_ptr, y_ptr = image, x_ptr + group * CHANNELS, y_ptr + group * OUT_CHANNELS
        if residual_ptr is not None:
            residual_ptr += group * OUT_CHANNELS

    # The band is stored as (group, slot, element of the strip, input of the step).
    band_ptr += group * (SLOT_CUTS[PARTS] * SLOT_WIDTH * INPUT_CUTS[PIECES])
    band, sums = (), ()
    for p in tl.static_range(PARTS):
        columns = tl.arange(SLOT_CUTS[p] * SLOT_WIDTH, SLOT_CUTS[p + 1] * SLOT_WIDTH)[None, :]
        for i in tl.static_range(PIECES):
            depths = tl.arange(INPUT_CUTS[i], INPUT_CUTS[i + 1])[:, None]
            band += (tl.load(band_ptr + columns * INPUT_CUTS[PIECES] + depths),)
        sums += (tl.zeros((BLOCK_M, columns.shape[1]), tl.float32),)

    # `n` counts through a slot. Strips may hang over the output's edges.
    n = tl.arange(0, SLOT_WIDTH)[None, :]
    bias = tl.load(bias_ptr + group * OUT_CHANNELS + n % OUT_CHANNELS).to(tl.float32)
    y_column = across * STRIP_WIDTH + n
    has_output = (image < batch) & (n < STRIP_WIDTH) & (y_column < OUT_WIDTH)
    pivot = tl.zeros((BLOCK_M, SLOT_WIDTH), tl.float32)  # This is a strip's first row of outputs.
    distances, squares = pivot, pivot
    for step in tl.range(FIRST_STEP, STRIP_HEIGHT + SLOTS - 1, num_stages=STAGES):
        inputs, slots, moved = (), (), ()
        for i in tl.static_range(PIECES):
            # `k` counts through the step's inputs. What lies outside the image counts as zero.
            k = tl.arange(INPUT_CUTS[i], INPUT_CUTS[i + 1])[None, :]
            row, left, j = (y_top + step) * STEP_DOWN - ABOVE, across * STEP_RIGHT - LEFT, k
            if STEP_DOWN > 1:
                row, j = row + k // WINDOW_WIDTH, k % WINDOW_WIDTH
            inside = (row >= 0) & (row < HEIGHT) & (left + j >= 0) & (left + j < WIDTH)
            inside &= (image < batch) & (k < STEP_DOWN * WINDOW_WIDTH)
            if SHARING > 1:
                j = _spread(k, WINDOW_WIDTH, CHANNELS, SHARING)
            first = ((plane * HEIGHT + row) * WIDTH + left) * SHARING
            inputs += (tl.load(x_ptr + (first + j), inside, 0.0),)
        for p in tl.static_range(PARTS):
            part = sums[p]
            for i in tl.static_range(PIECES):
                part = tl.dot(inputs[i], band[p * PIECES + i], part, input_precision=PRECISION)
            slots += _split_slots(part, SLOT_WIDTH)

        y_row = y_top + step - (SLOTS - 1)
        mask = has_output & (step >= SLOTS - 1) & (y_row < OUT_HEIGHT)
        offsets = ((plane * OUT_HEIGHT + y_row) * OUT_WIDTH + across * STRIP_WIDTH) * SHARING
        offsets += _spread(n, STRIP_WIDTH, OUT_CHANNELS, SHARING) if SHARING > 1 else n
        y = finish_and_store(
            slots[0] + bias,
            residual_ptr,
            y_ptr,
            offsets,
            mask,
            ACTIVATION,
            FIRST_ARG,
            SECOND_ARG,
            RESIDUAL_SLOPE,
        )
        if sums_ptr is not None:
            pivot = tl.where(step == SLOTS - 1, y, pivot)
            distance = tl.where((step >= SLOTS - 1) & (y_row < OUT_HEIGHT), y - pivot, 0.0)
            distances, squares = distances + distance, squares + distance * distance
        slots += (tl.zeros((BLOCK_M, SLOT_WIDTH), tl.float32),)
        for p in tl.static_range(PARTS):
            moved += (_join_slots(slots, SLOT_CUTS[p] + 1, SLOT_CUTS[p + 1] - SLOT_CUTS[p]),)
        sums = moved

    if sums_ptr is not None:
        count = tl.minimum(OUT_HEIGHT - y_top, STRIP_HEIGHT)
        both = around_zero(pivot, count, distances, squares)
        own = tl.program_id(0) * (STRIP_WIDTH // OUT_CHANNELS) + n // OUT_CHANNELS
        for i in tl.static_range(2):
            total = tl.sum(tl.where(has_output, both[i], 0.0), 0, keep_dims=True)
            place = (2 * own + i) * OUT_CHANNELS + n % OUT_CHANNELS
            tl.store(sums_ptr + place, total, n < STRIP_WIDTH)


def _two_powers(size: int, least: int) -> tuple[int, ...]:
    """Returns the bounds of one or two ranges that cover `size`, each a power of two long."""
    whole = max(power_of_two(size), least)
    rest = max(power_of_two(size - whole // 2), least)
    return (0, whole) if 2 * rest >= whole else (0, whole // 2, whole // 2 + rest)


class Strips(NamedTuple):
    """How a layer is cut into strips."""

    down: Axis
    across: Window
    slots: int
    slot_width: int
    input_cuts: tuple[int, ...]
    slot_cuts: tuple[int, ...]
    height: int
    programs: int

    @property
    def depth(self) -> int:
        """The inputs of one strip in one step, with padding."""
        return self.input_cuts[-1]

    @property
    def sums(self) -> int:
        """The sums of one strip, with padding."""
        return self.slot_cuts[-1] * self.slot_width

    @property
    def fits(self) -> bool:
        """Whether the registers can hold a strip."""
        return self.sums <= _MAX_SUMS and self.depth <= _MAX_STEP_DEPTH


def _cut_into_strips(layer: Layer, width: int, block: int, programs: int) -> Strips:
    down, across = height_and_width(layer)[0], window_across(layer, width)
    slots, outputs = blocks_of(down.span, down.stride), layer.weight.size(0) // layer.groups
    slot_width = max(power_of_two(width * outputs), _MIN_SLOT_WIDTH)
    is_small = power_of_two(slots) * slot_width <= _SMALL_PRODUCT
    in_a_row = layer.input_shape[0] * across.tiles
    # Each strip repeats the steps of its neighbour's last rows, so they are as tall as can be.
    height = blocks_of(
        down.output_size, max(max(programs // layer.groups, 1) * block // in_a_row, 1)
    )
    return Strips(
        down,
        across,
        slots,
        slot_width,
        _two_powers(down.stride * across.size * layer.weight.size(1), MIN_DOT_SIZE),
        _two_powers(slots, power_of_two(slots) if is_small else 1),
        height,
        layer.groups * blocks_of(in_a_row * blocks_of(down.output_size, height), block),
    )


def cheapest_strips(layer: Layer) -> list[tuple[int, int, int, int]]:
    """Returns the arguments of `as_rolling_strips` that fit the card, by a model of their cost."""
    costs = dict(_estimate(layer, 1 << shift, block) for shift in range(7) for block in (64, 128))
    found = sorted((arguments for arguments in costs if costs[arguments]), key=costs.__getitem__)
    if found and layer.is_grouped:
        # A group's loads are short, and a third program on each multiprocessor hides their latency.
        three_programs = 1, 64, 3, 3 * card_of(layer.weight.device).multiprocessors
        return [three_programs, *(it for it in found if it[1] == 64)]
    return found


def _estimate(layer: Layer, width: int, block: int) -> tuple[tuple[int, int, int, int], float]:
    """Returns the best arguments for such strips, and their cycles, or 0 if they do not fit."""
    card, size = card_of(layer.weight.device), layer.weight.itemsize
    strips = _cut_into_strips(layer, width, block, 1)
    row_bytes, slot_bytes = block * strips.depth * size, block * strips.slot_width * size

    def resident(stages: int) -> int:
        """Returns how many programs share a multiprocessor. More than two gain nothing."""
        buffers = stages * row_bytes + (1 + (stages - 1) * layer.has_residual) * slot_bytes
        shared_bytes = strips.depth * strips.sums * size + buffers + 1024
        return min(card.shared_bytes // shared_bytes, 128 // block)

    if not (strips.fits and (together := resident(3))):
        return (width, block, 0, 0), 0
    stages, programs = 4 if resident(4) == together else 3, together * card.multiprocessors
    strips = _cut_into_strips(layer, width, block, programs)
    work = row_bytes * (strips.sums / _PRODUCT_BYTES_PER_CYCLE + 1 / _LOADED_BYTES_PER_CYCLE)
    steps = strips.height + strips.slots - 1 + _STARTING_STEPS
    # The two halves of a large block wait for each other, where two programs would overlap.
    step_cycles = together * work + _STEP_CYCLES * block / 64
    return (width, block, stages, programs), blocks_of(
        strips.programs, programs
    ) * steps * step_cycles


def as_rolling_strips(layer: Layer, width: int, block: int, stages: int, programs: int) -> Layer:
    """Returns the layer as computed by this kernel, in strips that are `width` pixels wide.

    A program has `block` strips, and loads `stages` rows ahead. The strips' height is chosen to
    give about this many `programs`.
    """
    require_plain_convolution(layer)
    strips = _cut_into_strips(layer, width, block, programs)
    require(strips.fits, "a smaller band")
    down, across, slots, device = strips.down, strips.across, strips.slots, layer.weight.device
    inputs, outputs = layer.weight.size(1), layer.weight.size(0) // layer.groups
    # The first slot is the nearest to its end, so it gets the last rows of the kernel.
    rows = Window(down, 1, down.padding, slots * down.stride).taps(device).view(slots, -1).flip(0)
    band = banded_weight(layer, rows, across.taps(device))
    sizes = zip(
        (strips.depth, strips.slot_width, strips.slot_cuts[-1]), band.shape[:0:-1], strict=True
    )
    is_whole = strips.height == down.output_size
    grouped: dict[str, Any] = {}
    if layer.is_grouped:
        grouped = {"name": "grouped_convolution", "SHARING": layer.groups, "CHANNELS": inputs}
    return with_kernel(
        layer,
        fuseprof_rolling_convolution,
        F.pad(band, [extra for new, old in sizes for extra in (0, new - old)]).contiguous(),
        channels_last=not layer.is_depthwise,
        programs=strips.programs,
        GROUPS=layer.groups,
        OUT_CHANNELS=outputs,
        HEIGHT=down.size,
        WIDTH=across.axis.size * inputs,
        OUT_HEIGHT=down.output_size,
        OUT_WIDTH=across.axis.output_size * outputs,
        STRIP_HEIGHT=strips.height,
        STRIP_WIDTH=width * outputs,
        WINDOW_WIDTH=across.size * inputs,
        STEP_DOWN=down.stride,
        STEP_RIGHT=width * across.axis.stride * inputs,
        ABOVE=down.padding,
        LEFT=across.before * inputs,
        SLOTS=slots,
        FIRST_STEP=min(down.padding // down.stride, slots - 1) if is_whole else 0,
        INPUT_CUTS=strips.input_cuts,
        SLOT_CUTS=strips.slot_cuts,
        BLOCK_M=block,
        SLOT_WIDTH=strips.slot_width,
        STAGES=stages,
        PRECISION=dot_precision(),
        num_warps=block // 16,  # Four warps work together on 64 rows of a product.
        **grouped,
    )


def is_rolling(layer: Layer) -> bool:
    """Returns whether this kernel computes the layer."""
    call = layer.compute
    return isinstance(call, KernelCall) and call.kernel is fuseprof_rolling_convolution


def with_sums_of_strips(layer: Layer) -> Layer:
    """Has the kernel of a layer with one group store sums, for each column of a block's strips."""
    call = layer.compute
    assert isinstance(call, KernelCall)
    sizes = call.launch.constants
    down, across = (blocks_of(sizes[f"OUT_{it}"], sizes[f"STRIP_{it}"]) for it in _AXES)
    programs = layer.input_shape[0] * blocks_of(down * across, sizes["BLOCK_M"])
    parts = programs * sizes["STRIP_WIDTH"] // sizes["OUT_CHANNELS"]
    launch = replace(call.launch, programs=programs, summed_parts=parts)
    return with_kernel_launch(layer, call.kernel, launch, call.op_arguments[:-1])
