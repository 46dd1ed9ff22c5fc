"""A change of layout is exact for any layer. cuDNN and oneDNN pick their kernels by it."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from profiler.tuning.layer import Layer, TensorTransform, to_channels_last, unchanged
from profiler.tuning.rewrite import Candidate, Priority, layer_rewrite


def to_contiguous(x: Tensor) -> Tensor:
    """Returns the tensor with its channels first in memory."""
    return x.contiguous()


def _add_height(x: Tensor) -> Tensor:
    return x.unsqueeze(2)


def _drop_height(x: Tensor) -> Tensor:
    return x.squeeze(2)


def changes_only_layout(transform: TensorTransform) -> bool:
    """Returns whether a transform leaves each pixel's channels as they are."""
    return transform.forward in (to_contiguous, to_channels_last, _add_height)


def _transform_all_tensors(layer: Layer, transform: TensorTransform) -> Layer:
    return replace(
        layer,
        weight=transform.forward(layer.weight),
        input_transforms=(*layer.input_transforms, transform),
        output_transforms=(*layer.output_transforms, transform),
    )


def _channels_last_candidates(layer: Layer) -> Iterator[Candidate]:
    yield Candidate(((channels_last,),), Priority.USUAL, fuse=True)
    yield Candidate(((channels_last,),), Priority.LAST_RESORT)


def _hangs_in_channels_last(layer: Layer) -> bool:
    """oneDNN never finishes generating such a kernel (torch 2.13, bfloat16, AVX-512)."""
    weight = layer.weight
    narrow_depthwise = 1 < layer.groups == layer.input_shape[1] <= 16
    return weight.is_cpu and weight.itemsize == 2 and narrow_depthwise and weight.size(-1) >= 15


@layer_rewrite(
    candidates=_channels_last_candidates, unsafe_for=_hangs_in_channels_last, takes_any_size=True
)
def channels_last(layer: Layer) -> Layer:
    """Stores the input, the weight and the output with their channels last."""
    if len(layer.input_shape) == 3:
        # Torch makes the input of a 1-d convolution contiguous, so this becomes a 2-d one.
        layer = replace(
            _transform_all_tensors(layer, TensorTransform(_add_height, _drop_height)),
            input_shape=(*layer.input_shape[:2], 1, layer.input_shape[2]),
            output_shape=(*layer.output_shape[:2], 1, layer.output_shape[2]),
            stride=(1, *layer.stride),
            padding=(0, *layer.padding),
            dilation=(1, *layer.dilation),
            output_padding=(0, *layer.output_padding),
        )
    return _transform_all_tensors(layer, TensorTransform(to_channels_last, unchanged))


def _contiguous_candidates(layer: Layer) -> Iterator[Candidate]:
    yield Candidate(((contiguous,),), Priority.LAST_RESORT, fuse=True)
    yield Candidate(((contiguous,),), Priority.LAST_RESORT)


@layer_rewrite(candidates=_contiguous_candidates, takes_any_size=True)
def contiguous(layer: Layer) -> Layer:
    """Stores the input, the weight and the output with their channels first."""
    return _transform_all_tensors(layer, TensorTransform(to_contiguous, unchanged))
