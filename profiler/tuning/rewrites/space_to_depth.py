"""Space-to-depth is exact for one group, not transposed.

The pixels that a stride steps over become channels. That leaves a stride of 1, a smaller kernel,
and enough channels for the tensor cores.
"""

from collections.abc import Iterator
from math import ceil, prod

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, channels_per_vector, layer_rewrite, require
from profiler.tuning.rewrites.folding import fold_axis
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.rewrites.padding import channel_paddings, with_padded_input

_MAX_CHANNELS_TO_DEEPEN = 16


def _space_to_depth_candidates(layer: Layer) -> Iterator[Candidate]:
    sizes = zip(layer.weight.shape[2:], layer.stride, strict=True)
    overlapping = any(kernel > stride > 1 for kernel, stride in sizes)
    if overlapping and layer.input_shape[1] <= _MAX_CHANNELS_TO_DEEPEN:
        channels = layer.input_shape[1] * prod(layer.stride), layer.output_shape[1]
        aligned = not any(count % channels_per_vector(layer) for count in channels)
        padding = channel_paddings(layer)[0 if aligned else 1]
        yield Candidate(((channels_last,), (space_to_depth,), *padding), fuse=True)


@layer_rewrite(candidates=_space_to_depth_candidates, copies_input=True)
def space_to_depth(layer: Layer) -> Layer:
    """Gives each block of the input that one stride covers to one pixel, as its channels."""
    require(max(layer.stride) > 1 and not layer.transposed, "a strided convolution")
    axes = zip(layer.output_shape[2:], layer.kernel_spans, layer.stride, strict=True)
    # With the padding in the input, each window starts at a block and covers the fewest blocks.
    sizes = [stride * (outputs - 1 + ceil(span / stride)) for outputs, span, stride in axes]
    layer = with_padded_input(layer, sizes)
    for axis in range(-1, -len(sizes) - 1, -1):
        if layer.stride[axis] > 1:
            layer = fold_axis(layer, axis, 1)
    return layer
