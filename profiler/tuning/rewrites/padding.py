"""Channel padding is exact for one group. The new channels have zero weights, and stay zero."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform
from profiler.tuning.rewrite import (
    Candidate,
    Steps,
    channels_per_vector,
    layer_rewrite,
    require,
)
from profiler.tuning.rewrites.layout import channels_last


def _add_channels(x: Tensor, channels: int, padded: int) -> Tensor:
    return F.pad(x.movedim(1, -1), (0, padded - channels)).movedim(-1, 1)


def _drop_channels(x: Tensor, channels: int, padded: int) -> Tensor:
    return x[:, :channels]


def _padding_transforms(channels: int, padded: int) -> tuple[TensorTransform, ...]:
    if padded == channels:
        return ()
    return (TensorTransform(_add_channels, _drop_channels, (channels, padded)),)


def pad_pixels(x: Tensor, *amounts: int) -> Tensor:
    """Pads or crops the last axes, as F.pad does, and keeps the channels last in memory."""
    return F.pad(x.movedim(1, -1), (0, 0, *amounts)).movedim(-1, 1)


def _crop_pixels(x: Tensor, *amounts: int) -> Tensor:
    return pad_pixels(x, *(-amount for amount in amounts))


def with_padded_input(layer: Layer, sizes: Sequence[int]) -> Layer:
    """Moves the layer's padding into its input, whose end is padded or cropped to `sizes`."""
    ends = zip(layer.padding, layer.input_shape[2:], sizes, strict=True)
    amounts = [n for pad, old, new in reversed([*ends]) for n in (pad, new - old - pad)]
    if not any(amounts):
        return layer
    transform = TensorTransform(pad_pixels, _crop_pixels, tuple(amounts))
    return replace(
        layer,
        input_shape=(*layer.input_shape[:2], *sizes),
        padding=[0] * len(sizes),
        input_transforms=(*layer.input_transforms, transform),
    )


def channel_paddings(layer: Layer) -> list[Steps]:
    """Returns the two ways to go on: with the channels as they are, or padded."""
    return [(), ((pad_channels, channels_per_vector(layer)),)]


def _padding_candidates(layer: Layer) -> Iterator[Candidate]:
    yield Candidate(((pad_channels, channels_per_vector(layer)), (channels_last,)), fuse=True)


@layer_rewrite(candidates=_padding_candidates, copies_input=True, takes_any_size=True)
def pad_channels(layer: Layer, multiple: int) -> Layer:
    """Rounds both channel counts up to a multiple, which the fastest kernels need."""
    require(layer.groups == 1 and not layer.norm, "one group, and no batch norm")
    (batch, old_in, *input_sizes), (_, old_out, *output_sizes) = (
        layer.input_shape,
        layer.output_shape,
    )
    new_in, new_out = old_in + -old_in % multiple, old_out + -old_out % multiple
    require((new_in, new_out) != (old_in, old_out), "channels that are not such a multiple")
    rows, columns = (new_in, new_out) if layer.transposed else (new_out, new_in)
    weight = layer.weight.new_zeros(rows, columns, *layer.weight.shape[2:])
    weight[: layer.weight.size(0), : layer.weight.size(1)] = layer.weight
    return replace(
        layer,
        input_shape=(batch, new_in, *input_sizes),
        output_shape=(batch, new_out, *output_sizes),
        weight=weight,
        bias=None if layer.bias is None else F.pad(layer.bias, (0, new_out - old_out)),
        edge_masks=tuple(
            (axis, F.pad(it, (0, new_out - old_out))) for axis, it in layer.edge_masks
        ),
        input_transforms=layer.input_transforms + _padding_transforms(old_in, new_in),
        output_transforms=layer.output_transforms + _padding_transforms(old_out, new_out),
    )
