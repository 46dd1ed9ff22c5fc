"""Sub-pixel convolutions are exact for a transposed convolution with one group.

The outputs that lie within one stride become the channels of an ordinary convolution's pixel.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Candidate,
    Priority,
    channels_per_vector,
    layer_rewrite,
    require,
)
from profiler.tuning.rewrites.folding import regroup_axis
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import channel_paddings


def _subpixel_candidates(layer: Layer) -> Iterator[Candidate]:
    if layer.transposed:
        channels = layer.input_shape[1], layer.output_shape[1] * prod(layer.stride)
        aligned = not any(count % channels_per_vector(layer) for count in channels)
        padding = channel_paddings(layer)[0 if aligned else 1]
        yield Candidate(((channels_last,), (subpixel,), *padding), Priority.USUAL, fuse=True)


@layer_rewrite(candidates=_subpixel_candidates, copies_output=True)
def subpixel(layer: Layer) -> Layer:
    """Computes a transposed convolution as an ordinary one, followed by depth-to-space."""
    require(layer.transposed and layer.groups == 1, "a transposed convolution with one group")
    require(not layer.norm, "no batch norm")
    rank = len(layer.stride)
    layer = replace(layer, weight=layer.weight.transpose(0, 1), transposed=False)
    for axis in range(-1, -rank - 1, -1):
        stride = layer.stride[axis]
        # Input pixel i adds to output pixel i × stride + offset, with one offset for each tap.
        first, step = -layer.padding[axis], layer.dilation[axis]
        last = first + (layer.weight.size(axis) - 1) * step
        offset = torch.arange(first, last + 1, step, device=layer.weight.device)
        reach = -(last // stride), -(first // stride)
        layer = regroup_axis(layer, axis, (1, stride), offset % stride, -(offset // stride), reach)
    return replace(layer, output_padding=[0] * rank)
