"""Channel padding: exact for one group. The new channels have zero weights, and stay zero."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.runtime.layer import Form, Layer, require


def add_channels(x: Tensor, own: int, padded: int) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, padded - own)).movedim(-1, 1)


def drop_channels(x: Tensor, own: int, padded: int) -> Tensor:
    return x[:, :own]


def pad_channels(layer: Layer, multiple: int) -> Layer:
    """Round both channel counts up to a multiple, which the fastest kernels need."""
    require(layer.groups == 1 and not layer.norm, "one group, and no batch norm")
    (batch, old_in, *before), (_, old_out, *after) = layer.input, layer.output
    new_in, new_out = old_in + -old_in % multiple, old_out + -old_out % multiple
    require((new_in, new_out) != (old_in, old_out), "channels that are not such a multiple")
    rows, columns = (new_in, new_out) if layer.transposed else (new_out, new_in)
    weight = layer.weight.new_zeros(rows, columns, *layer.weight.shape[2:])
    weight[: layer.weight.size(0), : layer.weight.size(1)] = layer.weight
    takes = (Form(add_channels, drop_channels, (old_in, new_in)),) * (new_in > old_in)
    gives = (Form(add_channels, drop_channels, (old_out, new_out)),) * (new_out > old_out)
    return replace(
        layer,
        input=(batch, new_in, *before),
        output=(batch, new_out, *after),
        weight=weight,
        bias=None if layer.bias is None else F.pad(layer.bias, (0, new_out - old_out)),
        takes=layer.takes + takes,
        gives=layer.gives + gives,
    )
