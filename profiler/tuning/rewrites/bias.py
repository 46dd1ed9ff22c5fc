"""The bias as a channel: exact for one group, not transposed, where a tap never reads padding.

PyTorch adds the bias in a second pass over the output, which can cost more than the convolution.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.runtime.layer import Form, Layer, NotExact, require


def add_ones(x: Tensor) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, 1), value=1.0).movedim(-1, 1)


def drop_ones(x: Tensor) -> Tensor:
    return x[:, :-1]


def bias_as_channel(layer: Layer) -> Layer:
    """Give the input a channel of ones, whose weight is the bias."""
    if layer.bias is None:
        raise NotExact("this rewrite needs a bias")
    require(layer.groups == 1 and not layer.transposed, "a plain convolution")
    tap = []
    for axis in range(-len(layer.stride), 0):
        tap.append(-(-layer.padding[axis] // layer.dilation[axis]))
        first = tap[-1] * layer.dilation[axis] - layer.padding[axis]
        last = first + (layer.output[axis] - 1) * layer.stride[axis]
        inside = tap[-1] < layer.weight.size(axis) and last < layer.input[axis]
        require(inside, "a tap that never reads padding")
    weight = F.pad(layer.weight.movedim(1, -1), (0, 1)).movedim(-1, 1)
    weight[:, -1].movedim(0, -1)[tuple(tap)] = layer.bias
    return replace(
        layer,
        input=(layer.input[0], layer.input[1] + 1, *layer.input[2:]),
        weight=weight,
        bias=None,
        takes=(*layer.takes, Form(add_ones, drop_ones)),
    )
