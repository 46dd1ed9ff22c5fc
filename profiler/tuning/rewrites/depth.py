"""A 3-d convolution as 2-d ones is exact if it is not transposed.

The depth moves into the batch. The kernel's taps along it become either more input channels, or
separate 2-d convolutions whose results are added.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform, to_channels_last, unchanged
from profiler.tuning.rewrite import Candidate, channels_per_vector, layer_rewrite, require
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import channel_paddings

_MAX_STACKED_CHANNELS = 128


def _depth_to_batch(x: Tensor, depth: int) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _batch_to_depth(x: Tensor, depth: int) -> Tensor:
    frames: Tensor = x.unflatten(0, (-1, depth))
    return frames.transpose(1, 2)


def moves_depth_to_batch(transform: TensorTransform) -> bool:
    """Returns whether a transform makes each frame an image, and keeps the frames in order."""
    return transform.forward is _depth_to_batch


def _stack_frames(x: Tensor, taps: int, stride: int, padding: int, dilation: int) -> Tensor:
    """Gives each output frame the input frames that it reads, as its channels."""
    frames = F.pad(x.movedim(1, -1), (0, 0, 0, 0, 0, 0, padding, padding))
    windows = frames.unfold(1, dilation * (taps - 1) + 1, stride)[..., ::dilation]
    return windows.flatten(-2).flatten(0, 1).contiguous().movedim(-1, 1)


def _require_three_axes(layer: Layer) -> None:
    require(len(layer.stride) == 3, "a 3-d convolution")
    require(not (layer.transposed or layer.edge_masks), "a plain convolution")


def _stack_candidates(layer: Layer) -> Iterator[Candidate]:
    taps = layer.weight.size(2)
    channels = layer.input_shape[1] * taps
    if len(layer.stride) == 3 and (
        taps == 1 or (layer.groups == 1 and channels <= _MAX_STACKED_CHANNELS)
    ):
        counts = channels, layer.output_shape[1]
        aligned = layer.groups > 1 or not any(n % channels_per_vector(layer) for n in counts)
        padding = channel_paddings(layer)[0 if aligned else 1]
        yield Candidate(((channels_last,), (stack_depth,), *padding, (channels_last,)), fuse=True)


@layer_rewrite(candidates=_stack_candidates, copies_input=True)
def stack_depth(layer: Layer) -> Layer:
    """Computes a 3-d convolution as one 2-d convolution, on frames that are stacked as channels."""
    _require_three_axes(layer)
    (batch, inputs, _, *input_sizes), (_, outputs, depth, *output_sizes) = (
        layer.input_shape,
        layer.output_shape,
    )
    window = layer.weight.size(2), layer.stride[0], layer.padding[0], layer.dilation[0]
    to_batch = TensorTransform(_depth_to_batch, _batch_to_depth, (depth,))
    # No layer's output is stacked, so that transform is never undone.
    stack = (
        to_batch if window[:3] == (1, 1, 0) else TensorTransform(_stack_frames, unchanged, window)
    )
    return replace(
        layer,
        input_shape=(batch * depth, inputs * window[0], *input_sizes),
        output_shape=(batch * depth, outputs, *output_sizes),
        weight=layer.weight.flatten(1, 2),
        stride=layer.stride[1:],
        padding=layer.padding[1:],
        dilation=layer.dilation[1:],
        output_padding=layer.output_padding[1:],
        input_transforms=(*layer.input_transforms, stack),
        output_transforms=(*layer.output_transforms, to_batch),
    )


def _convolve_and_sum(taps: int, layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
    depth, stride = x.size(2), layer.stride[0]
    frames, y = _depth_to_batch(x, depth), None
    geometry = layer.stride[1:], layer.padding[1:], layer.dilation[1:], layer.groups
    for tap, weight in enumerate(layer.weight.chunk(taps)):
        result = _batch_to_depth(torch.conv2d(frames, weight, None, *geometry), depth).movedim(
            1, -1
        )
        if y is None:
            y = result.new_zeros(x.size(0), *layer.output_shape[2:], layer.output_shape[1])
        # Output frame i reads input frame i × stride + offset, unless that one is padding.
        offset = tap * layer.dilation[0] - layer.padding[0]
        first, end = max(0, -(offset // stride)), min(y.size(1), (depth - 1 - offset) // stride + 1)
        if first < end:
            y[:, first:end].add_(result[:, first * stride + offset :: stride][:, : end - first])
    assert y is not None
    return layer.epilogue(layer.add_bias(y.movedim(-1, 1)), residual)


def _sum_candidates(layer: Layer) -> Iterator[Candidate]:
    kernel = layer.weight.shape[2:]
    if len(kernel) == 3 and layer.groups > 1 and kernel[0] > 1 and prod(kernel[1:]) > 1:
        yield Candidate(((channels_last,), (sum_over_depth,)))


@layer_rewrite(candidates=_sum_candidates)
def sum_over_depth(layer: Layer) -> Layer:
    """Computes a 3-d convolution as the sum of one 2-d convolution for each tap of the depth."""
    _require_three_axes(layer)
    weight = to_channels_last(layer.weight.movedim(2, 0).flatten(0, 1))
    return replace(layer, weight=weight, compute=partial(_convolve_and_sum, layer.weight.size(2)))
