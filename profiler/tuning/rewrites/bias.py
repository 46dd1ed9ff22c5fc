"""The bias as a channel is exact for one group, not transposed, if a tap never reads padding.

PyTorch adds the bias in a second pass over the output, which can cost more than the convolution.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform
from profiler.tuning.rewrite import (
    Candidate,
    NotExact,
    is_exact,
    layer_rewrite,
    require,
)
from profiler.tuning.rewrites.fused import cudnn_fused
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.padding import channel_paddings


def _add_ones(x: Tensor) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, 1), value=1.0).movedim(-1, 1)


def _drop_ones(x: Tensor) -> Tensor:
    return x[:, :-1]


def _bias_candidates(layer: Layer) -> Iterator[Candidate]:
    # Copying the input is cheap beside the bias add only if the output has far more channels.
    widens = layer.output_shape[1] >= 4 * layer.input_shape[1]
    if widens and not is_exact(layer, [(cudnn_fused,)]):
        for padding in channel_paddings(layer):
            for layout in (channels_last, contiguous):
                yield Candidate(((bias_as_channel,), *padding, (layout,)))


@layer_rewrite(candidates=_bias_candidates, copies_input=True, includes_bias=True)
def bias_as_channel(layer: Layer) -> Layer:
    """Gives the input a channel of ones, whose weight is the bias."""
    if layer.bias is None:
        raise NotExact("this rewrite needs a bias")
    require(layer.groups == 1 and not layer.transposed, "a plain convolution")
    # The bias goes on the first tap of each axis that lies inside the input at every position.
    tap = []
    for axis in range(-len(layer.stride), 0):
        tap.append(-(-layer.padding[axis] // layer.dilation[axis]))
        first = tap[-1] * layer.dilation[axis] - layer.padding[axis]
        last = first + (layer.output_shape[axis] - 1) * layer.stride[axis]
        inside = tap[-1] < layer.weight.size(axis) and last < layer.input_shape[axis]
        require(inside, "a tap that never reads padding")
    weight = F.pad(layer.weight.movedim(1, -1), (0, 1)).movedim(-1, 1)
    weight[:, -1].movedim(0, -1)[tuple(tap)] = layer.bias
    return replace(
        layer,
        input_shape=(layer.input_shape[0], layer.input_shape[1] + 1, *layer.input_shape[2:]),
        weight=weight,
        bias=None,
        input_transforms=(*layer.input_transforms, TensorTransform(_add_ones, _drop_ones)),
    )
