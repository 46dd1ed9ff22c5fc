"""Folding makes neighbouring pixels the channels of one, so a narrow layer fills tensor cores.

It is exact for one group, not transposed, if the factor divides the output's size, and the factor
times the stride divides the input's. In channels-last memory, folding the width copies nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod, sqrt

import torch
from torch import Tensor

from profiler.tuning.rewrites.layout import channels_last, to_channels_last
from profiler.tuning.rewrites.padding import pad_channels
from profiler.tuning.runtime.layer import Layer, TensorTransform
from profiler.tuning.runtime.rewrite import (
    Candidate,
    NotExact,
    Steps,
    apply_steps,
    channels_per_vector,
    layer_rewrite,
    require,
)

_MAX_NARROW_CHANNELS = 32  # A layer with more channels already fills a tensor core's tile.
_MAX_TILE_CHANNELS, _MAX_FOLDED_CHANNELS = 128, 256
_WIDTH_FOLDS_TRIED, _HEIGHT_FOLDS_TRIED = 4, 5


def _fold_pixels(x: Tensor, axis: int, factor: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1).unflatten(axis - 1, (-1, factor))
    return pixels.movedim(axis - 1, -2).flatten(-2).movedim(-1, 1)


def _unfold_pixels(x: Tensor, axis: int, factor: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1).unflatten(-1, (factor, -1))
    return pixels.movedim(-2, axis - 1).flatten(axis - 2, axis - 1).movedim(-1, 1)


def _fold_axis(layer: Layer, axis: int, factor: int) -> Layer:
    """Makes the weight a band of blocks, one for each pair of an output and an input pixel."""
    require(layer.groups == 1 and not (layer.transposed or layer.norm), "a plain convolution")
    require(-axis <= len(layer.stride), "that axis")
    input_factor = factor * layer.stride[axis]
    require(
        layer.input_shape[axis] % input_factor == layer.output_shape[axis] % factor == 0,
        "sizes that it divides",
    )
    shrinkage = layer.input_shape[axis] // input_factor - layer.output_shape[axis] // factor
    # For each output pixel of a fold and each tap, `read` is the input pixel that is multiplied.
    pixel, tap = torch.arange(factor)[:, None], torch.arange(layer.weight.size(axis))
    read = pixel * layer.stride[axis] + tap * layer.dilation[axis] - layer.padding[axis]
    padding = max(0, -int(read.min() // input_factor), int(read.max() // input_factor) - shrinkage)
    taps = layer.weight.movedim(axis, 0)
    blocks = taps.new_zeros(factor, input_factor, shrinkage + 2 * padding + 1, *taps.shape[1:])
    blocks[pixel, read % input_factor, read // input_factor + padding] = taps
    weight = blocks.movedim((3, 4), (1, 3)).flatten(2, 3).flatten(0, 1).movedim(2, axis)

    def with_axis(sizes: Sequence[int], size: int) -> list[int]:
        return [*sizes[:axis], size, *sizes[len(sizes) + axis + 1 :]]

    def folded(shape: Sequence[int], by: int) -> list[int]:
        return with_axis([shape[0], shape[1] * by, *shape[2:]], shape[axis] // by)

    return replace(
        layer,
        input_shape=folded(layer.input_shape, input_factor),
        output_shape=folded(layer.output_shape, factor),
        weight=to_channels_last(weight),
        bias=None if layer.bias is None else layer.bias.repeat(factor),
        stride=with_axis(layer.stride, 1),
        padding=with_axis(layer.padding, padding),
        dilation=with_axis(layer.dilation, 1),
        input_transforms=(
            *layer.input_transforms,
            TensorTransform(_fold_pixels, _unfold_pixels, (axis, input_factor)),
        ),
        output_transforms=(
            *layer.output_transforms,
            TensorTransform(_fold_pixels, _unfold_pixels, (axis, factor)),
        ),
    )


def _fold_candidates(layer: Layer) -> Iterator[Candidate]:
    """Yields the folds that promise the least work: a few of the width, and a few of both axes."""
    narrow = min(layer.input_shape[1], layer.output_shape[1]) <= _MAX_NARROW_CHANNELS
    if not narrow or layer.groups > 1 or layer.transposed:
        return
    vector = channels_per_vector(layer)
    work: dict[Steps, float] = {}
    paddings: list[Steps] = [(), ((pad_channels, vector),)]
    for padding, width, height in product(paddings, range(2, 17), range(1, 6)):
        if height > width or layer.output_shape[-1] % width or layer.output_shape[-2] % height:
            continue
        if layer.input_shape[1] * width * height > _MAX_FOLDED_CHANNELS:
            continue
        steps = (*padding, (channels_last,), (fold_width, width))
        if height > 1:
            steps += ((fold_height, height),)
        try:
            folded = apply_steps(layer, steps)
        except NotExact:
            continue
        outputs, inputs = folded.weight.shape[:2]
        aligned = inputs % vector == outputs % vector == 0
        if aligned and max(inputs, outputs / 2) <= _MAX_FOLDED_CHANNELS:
            # Kernels work in tiles of 16 channels, and more outputs mean more reuse of the input.
            tiles = ceil(inputs / 16) * ceil(outputs / 16)
            products = tiles * prod(folded.weight.shape[2:]) * prod(folded.output_shape[2:])
            work[steps] = products / sqrt(min(outputs, _MAX_TILE_CHANNELS))
    ranked = sorted(work, key=work.__getitem__)
    both_axes = [steps for steps in ranked if steps[-1][0] is fold_height]
    width_only = [steps for steps in ranked if steps not in both_axes]
    for steps in width_only[:_WIDTH_FOLDS_TRIED] + both_axes[:_HEIGHT_FOLDS_TRIED]:
        yield Candidate(steps, fuse=True)


@layer_rewrite(candidates=_fold_candidates)
def fold_width(layer: Layer, factor: int) -> Layer:
    """Computes this many neighbouring pixels of a row as one pixel with more channels."""
    return _fold_axis(layer, -1, factor)


@layer_rewrite(copies_input=True)
def fold_height(layer: Layer, factor: int) -> Layer:
    """Computes this many neighbouring pixels of a column as one pixel with more channels."""
    return _fold_axis(layer, -2, factor)
