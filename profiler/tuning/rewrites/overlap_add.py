"""A product and an overlap-add are exact for a transposed convolution that is not dilated.

One matrix product gives each input pixel's whole window. The kernel is cut into blocks of one
stride, and the windows' blocks that overlap are then added, with one op for each block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Priority, layer_rewrite, require
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.matmul import require_same_precision
from profiler.tuning.rewrites.padding import pad_pixels

_MAX_BLOCKS = 16


def _blocks_per_axis(layer: Layer) -> list[int]:
    return [ceil(k / s) for k, s in zip(layer.weight.shape[2:], layer.stride, strict=True)]


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _multiply_and_add(
    blocks: list[int], layer: Layer, x: Tensor, residual: Tensor | None
) -> Tensor:
    (batch, _, *sizes), strides, groups = x.shape, layer.stride, layer.groups
    pixels = x.movedim(1, -1).reshape(-1, groups, layer.weight.size(1)).transpose(0, 1)
    if layer.weight.size(1) == 1:  # With nothing to sum, a compiler fuses this into the additions.
        windows = pixels * layer.weight
    else:
        windows = pixels[0] @ layer.weight[0] if groups == 1 else pixels @ layer.weight
    # The axes become: the block, the batch, each axis's pixel and phase, the group, the channel.
    rank = len(sizes)
    windows = windows.view(groups, batch, *sizes, prod(blocks), *strides, -1)
    pixel_and_phase = _interleaved(range(2, 2 + rank), range(3 + rank, 3 + 2 * rank))
    windows = windows.permute(2 + rank, 1, *pixel_and_phase, 0, -1)
    lengths = [size + count - 1 for size, count in zip(sizes, blocks, strict=True)]
    if prod(blocks) == 1:
        y = windows[0]
    else:
        y = x.new_zeros(batch, *_interleaved(lengths, strides), *windows.shape[-2:])
        for block, offsets in zip(windows, product(*map(range, blocks)), strict=True):
            target = y
            for axis, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
                target = target.narrow(1 + 2 * axis, offset, size)
            target += block
    full = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    y = y.reshape(batch, *full, -1).movedim(-1, 1)
    ends = zip(layer.padding, layer.output_shape[2:], full, strict=True)
    if any(crop := [n for pad, size, had in reversed([*ends]) for n in (-pad, size + pad - had)]):
        y = pad_pixels(y, *crop)
    return layer.epilogue(layer.add_bias(y), residual)


def _overlap_add_candidates(layer: Layer) -> Iterator[Candidate]:
    if layer.transposed and prod(_blocks_per_axis(layer)) <= _MAX_BLOCKS:
        yield Candidate(((channels_last,), (overlap_add,)), Priority.USUAL)


@layer_rewrite(candidates=_overlap_add_candidates, replaces_convolution=True, includes_bias=True)
def overlap_add(layer: Layer) -> Layer:
    """Multiplies each input pixel by the whole kernel, and adds the windows where they overlap."""
    require(layer.transposed and max(layer.dilation) == 1, "a transposed convolution, not dilated")
    require_same_precision(layer)
    blocks, rank = _blocks_per_axis(layer), len(layer.stride)
    axes = zip(blocks, layer.stride, layer.weight.shape[2:], strict=True)
    ends = [n for m, s, k in reversed([*axes]) for n in (0, m * s - k)]
    weight = F.pad(layer.weight, ends) if any(ends) else layer.weight
    weight = weight.reshape(*weight.shape[:2], *_interleaved(blocks, layer.stride))
    # For each input channel, the columns are ordered by block, by phase and by output channel.
    weight = weight.permute(0, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2), 1)
    weight = weight.reshape(layer.groups, layer.input_shape[1] // layer.groups, -1).contiguous()
    return replace(layer, weight=weight, compute=partial(_multiply_and_add, blocks))
