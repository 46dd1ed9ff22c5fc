"""Folding makes neighbouring pixels the channels of one, so a narrow layer fills tensor cores.

It is exact for one group, not transposed. A size that the factor does not divide is padded with
zeros. Otherwise, in channels-last memory, folding the width copies nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod, sqrt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform, to_channels_last
from profiler.tuning.rewrite import (
    Candidate,
    Steps,
    channels_per_vector,
    layer_rewrite,
    require,
)
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import channel_paddings

_MAX_NARROW_CHANNELS = 32  # A layer with more channels already fills a tensor core's tile.
_MAX_TILE_CHANNELS, _MAX_FOLDED_CHANNELS = 128, 256
_WIDTH_FOLDS_TRIED, _HEIGHT_FOLDS_TRIED = 4, 5
_PADDED_AXIS_COST = 1.1  # Its edge must be zeroed after each layer.


def _fold_pixels(x: Tensor, axis: int, factor: int, size: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1)
    if axis == -1 and not size % factor and pixels.is_contiguous() and not x.storage_offset():
        # This is the same view as below. It makes a compiler write `x` with its channels last.
        folded = pixels.view(*pixels.shape[:-2], size // factor, -1).movedim(-1, 1)
        return x.as_strided(folded.shape, folded.stride())
    if size % factor:
        pixels = F.pad(pixels, [0, 0] * -axis + [0, -size % factor])
    pixels = pixels.unflatten(axis - 1, (-1, factor))
    return pixels.movedim(axis - 1, -2).flatten(-2).movedim(-1, 1)


def _unfold_pixels(x: Tensor, axis: int, factor: int, size: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1).unflatten(-1, (factor, -1))
    pixels = pixels.movedim(-2, axis - 1).flatten(axis - 2, axis - 1).movedim(-1, 1)
    return pixels.narrow(axis, 0, size) if size % factor else pixels


def _fold_transforms(axis: int, factor: int, size: int) -> tuple[TensorTransform, ...]:
    transform = TensorTransform(_fold_pixels, _unfold_pixels, (axis, factor, size))
    return (transform,) if factor > 1 else ()


def _band(first: int, last: int, shrinkage: int) -> tuple[int, int]:
    """Returns the padding and the kernel size that reach these offsets, and shrink by this much."""
    padding = max(0, -first, last - shrinkage)
    return padding, shrinkage + 2 * padding + 1


def regroup_axis(
    layer: Layer,
    axis: int,
    factors: tuple[int, int],
    pixel: Tensor,
    read: Tensor,
    reach: tuple[int, int],
) -> Layer:
    """Makes the weight a band of blocks, one for each pair of an output and an input pixel.

    The input and the output are folded by their `factors`. The last dimension of `pixel` and
    `read` is the kernel's tap: it adds to output `pixel` of a fold, from the input pixel `read`.
    `reach` has the least and the greatest of those, since a traced tensor cannot be asked.
    """
    input_factor, factor = factors
    input_size, output_size = layer.input_shape[axis], layer.output_shape[axis]
    shrinkage = ceil(input_size / input_factor) - ceil(output_size / factor)
    offset = read // input_factor
    padding, kernel_size = _band(reach[0] // input_factor, reach[1] // input_factor, shrinkage)
    taps = layer.weight.movedim(axis, 0)
    blocks = taps.new_zeros(factor, input_factor, kernel_size, *taps.shape[1:])
    blocks[pixel, read % input_factor, offset + padding] = taps
    weight = blocks.movedim((3, 4), (1, 3)).flatten(2, 3).flatten(0, 1).movedim(2, axis)
    masks = [(each, mask.repeat(factor)) for each, mask in layer.edge_masks]
    if output_size % factor:
        beyond = torch.arange(factor, device=weight.device) >= output_size % factor
        masks.append((axis, beyond.repeat_interleave(layer.output_shape[1])))

    def with_axis(sizes: Sequence[int], size: int) -> list[int]:
        return [*sizes[:axis], size, *sizes[len(sizes) + axis + 1 :]]

    def folded(shape: Sequence[int], by: int) -> list[int]:
        return with_axis([shape[0], shape[1] * by, *shape[2:]], ceil(shape[axis] / by))

    return replace(
        layer,
        input_shape=folded(layer.input_shape, input_factor),
        output_shape=folded(layer.output_shape, factor),
        weight=to_channels_last(weight),
        bias=None if layer.bias is None else layer.bias.repeat(factor),
        stride=with_axis(layer.stride, 1),
        padding=with_axis(layer.padding, padding),
        dilation=with_axis(layer.dilation, 1),
        edge_masks=tuple(masks),
        input_transforms=layer.input_transforms + _fold_transforms(axis, input_factor, input_size),
        output_transforms=layer.output_transforms + _fold_transforms(axis, factor, output_size),
    )


def fold_axis(layer: Layer, axis: int, factor: int) -> Layer:
    """Folds the output by the factor, and the input by the factor times the stride."""
    require(layer.groups == 1 and not (layer.transposed or layer.norm), "a plain convolution")
    require(-axis <= len(layer.stride), "that axis")
    require(axis not in dict(layer.edge_masks), "an axis that has not been padded")
    taps, stride, device = layer.weight.size(axis), layer.stride[axis], layer.weight.device

    def read(pixel: Any, tap: Any) -> Any:
        return pixel * stride + tap * layer.dilation[axis] - layer.padding[axis]

    pixel, tap = torch.arange(factor, device=device)[:, None], torch.arange(taps, device=device)
    reach = read(0, 0), read(factor - 1, taps - 1)
    return regroup_axis(layer, axis, (factor * stride, factor), pixel, read(pixel, tap), reach)


def _folded_work(layer: Layer, multiple: int, factors: dict[int, int]) -> float | None:
    """Estimates the cost of a fold, without building it. Returns None if it is not worth a try."""
    inputs, outputs = (n + -n % multiple for n in (layer.input_shape[1], layer.output_shape[1]))
    taps, positions, cost = [*layer.weight.shape[2:]], [*layer.output_shape[2:]], 1.0
    for axis, factor in factors.items():
        stride, padding = layer.stride[axis], layer.padding[axis]
        last_read = (factor - 1) * stride + (taps[axis] - 1) * layer.dilation[axis] - padding
        step, size = factor * stride, layer.input_shape[axis]
        if size % step or positions[axis] % factor:
            cost *= _PADDED_AXIS_COST
        positions[axis] = ceil(positions[axis] / factor)
        shrinkage = ceil(size / step) - positions[axis]
        _, taps[axis] = _band(-padding // step, last_read // step, shrinkage)
        inputs, outputs = inputs * step, outputs * factor
    vector = channels_per_vector(layer)
    if inputs % vector or outputs % vector or max(inputs, outputs / 2) > _MAX_FOLDED_CHANNELS:
        return None
    # Kernels work in tiles of 16 channels, and more outputs mean more reuse of the input.
    products = ceil(inputs / 16) * ceil(outputs / 16) * prod(taps) * prod(positions)
    return cost * products / sqrt(min(outputs, _MAX_TILE_CHANNELS))


def _fold_candidates(layer: Layer) -> Iterator[Candidate]:
    """Yields the folds that promise the least work: a few of the width, and a few of both axes."""
    channels = layer.input_shape[1], layer.output_shape[1]
    if min(channels) > _MAX_NARROW_CHANNELS or layer.groups > 1 or layer.transposed:
        return
    paddings = channel_paddings(layer)
    if not any(count % channels_per_vector(layer) for count in channels):
        del paddings[1:]
    heights = range(1, 6 if len(layer.stride) > 1 else 2)
    work: dict[Steps, float] = {}
    dividing = set()
    for padding, width, height in product(paddings, range(2, 17), heights):
        factors = {-1: width, -2: height} if height > 1 else {-1: width}
        if height > width or any(factor > layer.output_shape[a] for a, factor in factors.items()):
            continue
        steps = (*padding, (channels_last,), (fold_width, width))
        if height > 1:
            steps += ((fold_height, height),)
        if estimate := _folded_work(layer, padding[0][1] if padding else 1, factors):
            work[steps] = estimate
            if not any(layer.output_shape[axis] % factor for axis, factor in factors.items()):
                dividing.add(steps)
    ranked = sorted(work, key=work.__getitem__)
    chosen = []
    for last_step, count in (fold_width, _WIDTH_FOLDS_TRIED), (fold_height, _HEIGHT_FOLDS_TRIED):
        kind = [steps for steps in ranked if steps[-1][0] is last_step]
        # The estimate is rough, so the best folds that need no padding are always among the tries.
        chosen += [*kind[: count - 1], *[steps for steps in kind if steps in dividing][: count - 1]]
    for steps in sorted(set(chosen), key=ranked.index):
        yield Candidate(steps, fuse=True)


@layer_rewrite(candidates=_fold_candidates)
def fold_width(layer: Layer, factor: int) -> Layer:
    """Computes this many neighbouring pixels of a row as one pixel with more channels."""
    return fold_axis(layer, -1, factor)


@layer_rewrite(copies_input=True, copies_output=True)
def fold_height(layer: Layer, factor: int) -> Layer:
    """Computes this many neighbouring pixels of a column as one pixel with more channels."""
    return fold_axis(layer, -2, factor)
