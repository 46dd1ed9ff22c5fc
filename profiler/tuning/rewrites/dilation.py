"""Dilation as a reshape is exact for a stride of 1, not transposed.

A dilated kernel reads pixels of one phase alone. Each phase becomes an image of its own in the
batch, on which the kernel is an ordinary one.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, prod

from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform
from profiler.tuning.rewrite import Candidate, layer_rewrite, require
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import pad_pixels, with_padded_input


def _space_to_batch(x: Tensor, *dilation: int) -> Tensor:
    rank, pixels = len(dilation), x.movedim(1, -1)
    for axis, step in enumerate(dilation):
        pixels = pixels.unflatten(1 + 2 * axis, (-1, step))
    phases_first = pixels.permute(0, *range(2, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
    return phases_first.flatten(0, rank).contiguous().movedim(-1, 1)


def _batch_to_space(x: Tensor, *dilation: int) -> Tensor:
    rank, sizes = len(dilation), [n * step for n, step in zip(x.shape[2:], dilation, strict=True)]
    pixels = x.movedim(1, -1).unflatten(0, (-1, *dilation))
    order = [each for axis in range(1, rank + 1) for each in (rank + axis, axis)]
    result: Tensor = pixels.permute(0, *order, -1).reshape(-1, *sizes, x.size(1))
    return result.movedim(-1, 1)


def _pad_output(x: Tensor, *extra: int) -> Tensor:
    """Unlike an input's padding this is not kept at zero, so it is a transform of its own."""
    return pad_pixels(x, *(n for amount in reversed(extra) for n in (0, amount)))


def _crop_output(x: Tensor, *extra: int) -> Tensor:
    return x[(..., *(slice(-amount or None) for amount in extra))]


def _dilation_candidates(layer: Layer) -> Iterator[Candidate]:
    yield Candidate(((channels_last,), (dilation_to_batch,)), fuse=True)


@layer_rewrite(candidates=_dilation_candidates, copies_input=True, copies_output=True)
def dilation_to_batch(layer: Layer) -> Layer:
    """Moves the phases of each dilated axis into the batch."""
    dilation = tuple(layer.dilation)
    require(max(dilation) > 1 and max(layer.stride) == 1, "a dilation, and a stride of 1")
    require(not (layer.transposed or layer.edge_masks), "a plain convolution")

    def divided(sizes: list[int]) -> list[int]:
        return [ceil(size / step) for size, step in zip(sizes, dilation, strict=True)]

    outputs = [*layer.output_shape[2:]]
    extra = tuple(-size % step for size, step in zip(outputs, dilation, strict=True))
    if any(extra) or any(pad % step for pad, step in zip(layer.padding, dilation, strict=True)):
        axes = zip(divided(outputs), layer.weight.shape[2:], dilation, strict=True)
        layer = with_padded_input(layer, [(n + taps - 1) * step for n, taps, step in axes])
    padding = (TensorTransform(_pad_output, _crop_output, extra),) if any(extra) else ()
    transform = TensorTransform(_space_to_batch, _batch_to_space, dilation)
    batch = layer.input_shape[0] * prod(dilation)
    return replace(
        layer,
        input_shape=(batch, layer.input_shape[1], *divided([*layer.input_shape[2:]])),
        output_shape=(batch, layer.output_shape[1], *divided(outputs)),
        padding=divided([*layer.padding]),
        dilation=[1] * len(dilation),
        input_transforms=(*layer.input_transforms, transform),
        output_transforms=(*layer.output_transforms, *padding, transform),
    )
