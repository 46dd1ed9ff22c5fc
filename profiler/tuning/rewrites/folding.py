"""Folding: neighbouring pixels become the channels of one, so a narrow layer fills tensor cores.

Exact for one group, not transposed, where the factor divides the output's size, and the factor
times the stride divides the input's. In channels-last memory, folding the width copies nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from profiler.tuning.rewrites.layout import to_channels_last
from profiler.tuning.runtime.layer import Form, Layer, require


def fold_pixels(x: Tensor, axis: int, factor: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1).unflatten(axis - 1, (-1, factor))
    return pixels.movedim(axis - 1, -2).flatten(-2).movedim(-1, 1)


def unfold_pixels(x: Tensor, axis: int, factor: int) -> Tensor:
    pixels: Tensor = x.movedim(1, -1).unflatten(-1, (factor, -1))
    return pixels.movedim(-2, axis - 1).flatten(axis - 2, axis - 1).movedim(-1, 1)


def fold_axis(layer: Layer, axis: int, factor: int) -> Layer:
    """The weight becomes banded blocks: one for each pair of an output and an input pixel."""
    require(layer.groups == 1 and not (layer.transposed or layer.norm), "a plain convolution")
    require(-axis <= len(layer.stride), "that axis")
    taken = factor * layer.stride[axis]
    require(layer.input[axis] % taken == layer.output[axis] % factor == 0, "sizes that it divides")
    lost = layer.input[axis] // taken - layer.output[axis] // factor
    pixel, tap = torch.arange(factor)[:, None], torch.arange(layer.weight.size(axis))
    read = pixel * layer.stride[axis] + tap * layer.dilation[axis] - layer.padding[axis]
    padding = max(0, -int(read.min() // taken), int(read.max() // taken) - lost)
    taps = layer.weight.movedim(axis, 0)
    blocks = taps.new_zeros(factor, taken, lost + 2 * padding + 1, *taps.shape[1:])
    blocks[pixel, read % taken, read // taken + padding] = taps
    weight = blocks.movedim((3, 4), (1, 3)).flatten(2, 3).flatten(0, 1).movedim(2, axis)

    def along(sizes: Sequence[int], size: int) -> list[int]:
        return [*sizes[:axis], size, *sizes[len(sizes) + axis + 1 :]]

    def folded(shape: Sequence[int], by: int) -> list[int]:
        return along([shape[0], shape[1] * by, *shape[2:]], shape[axis] // by)

    return replace(
        layer,
        input=folded(layer.input, taken),
        output=folded(layer.output, factor),
        weight=to_channels_last(weight),
        bias=None if layer.bias is None else layer.bias.repeat(factor),
        stride=along(layer.stride, 1),
        padding=along(layer.padding, padding),
        dilation=along(layer.dilation, 1),
        takes=(*layer.takes, Form(fold_pixels, unfold_pixels, (axis, taken))),
        gives=(*layer.gives, Form(fold_pixels, unfold_pixels, (axis, factor))),
    )


def fold_width(layer: Layer, factor: int) -> Layer:
    """Compute this many neighbouring pixels of a row as one pixel with more channels."""
    return fold_axis(layer, -1, factor)


def fold_height(layer: Layer, factor: int) -> Layer:
    """Compute this many neighbouring pixels of a column as one pixel with more channels."""
    return fold_axis(layer, -2, factor)
