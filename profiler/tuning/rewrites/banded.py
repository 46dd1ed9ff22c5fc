"""The banded kernels are exact for a 1-d or 2-d layer. The tiled one needs one group, or depthwise.

They pay for narrow layers and groups, which cannot fill the tensor cores otherwise, and for
depthwise layers with large kernels, which would not use them at all.
"""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.launch import gets_tensor_cores
from profiler.tuning.kernels.pointwise import is_pointwise
from profiler.tuning.kernels.rolling import as_rolling_strips, cheapest_strips
from profiler.tuning.kernels.tiled import as_banded_tiles, cheapest_tiles
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Candidate,
    Priority,
    Steps,
    apply_steps,
    generated_rewrite,
)
from profiler.tuning.rewrites.depth import stack_depth
from profiler.tuning.rewrites.groups import merging_steps
from profiler.tuning.rewrites.layout import channels_last, contiguous
from profiler.tuning.rewrites.padding import pad_channels

_MAX_BANDED_INPUTS, _MAX_BANDED_OUTPUTS, _BANDED_CHANNEL_MULTIPLE = 32, 64, 4
_MAX_STACKED_INPUTS, _MAX_GROUP_CHANNELS = 16, 64
_MIN_TOEPLITZ_WIDTH = 7  # In 2-d, the ordinary cores do better on a narrower depthwise kernel.
_MANY_TAPS = 100  # With more, the ordinary cores cannot keep up with memory.


def _steps_before_band(layer: Layer) -> Steps:
    """Returns the layout that a banded kernel needs, or nothing if it is not worth trying."""
    kernel, counts = layer.weight.shape[2:], (layer.input_shape[1], layer.output_shape[1])
    if layer.transposed or layer.norm:
        return ()
    if len(kernel) > 2:  # Stacking frames costs a copy of the input, which pays if that is narrow.
        frames = (channels_last,), (stack_depth,)
        is_narrow = layer.groups == 1 and counts[0] * kernel[0] <= _MAX_STACKED_INPUTS
        later = _steps_before_band(apply_steps(layer, frames)) if is_narrow else ()
        return later and (*frames, *later)
    if layer.is_depthwise:
        return ((contiguous,),) if len(kernel) == 1 or kernel[1] >= _MIN_TOEPLITZ_WIDTH else ()
    if layer.groups > 1:
        is_narrow = max(counts) <= _MAX_GROUP_CHANNELS * layer.groups
        is_image = len(kernel) == 2 and kernel[0] > 1
        return (*merging_steps(layer), (channels_last,)) if is_narrow and is_image else ()
    if counts[0] > _MAX_BANDED_INPUTS or counts[1] > _MAX_BANDED_OUTPUTS:
        return ()
    if any(count % _BANDED_CHANNEL_MULTIPLE for count in counts):  # Vector loads need this.
        return (pad_channels, _BANDED_CHANNEL_MULTIPLE), (channels_last,)
    return () if is_pointwise(layer) else ((channels_last,),)


def _band_is_likely(layer: Layer) -> bool:
    kernel = layer.weight.shape[2:]
    return not layer.is_depthwise or len(kernel) == 1 or prod(kernel) > _MANY_TAPS


def _rolling_candidates(layer: Layer) -> Iterator[Candidate]:
    if not ((steps := _steps_before_band(layer)) and gets_tensor_cores(layer)):
        return
    likely = _band_is_likely(layer)
    for rank, strips in enumerate(cheapest_strips(apply_steps(layer, steps))[: 3 if likely else 1]):
        priority = Priority.NEARLY_CERTAIN if likely and not rank else Priority.PROMISING
        yield Candidate((*steps, (rolling_kernel, *strips)), priority)


@generated_rewrite(_rolling_candidates)
def rolling_kernel(layer: Layer, width: int, block: int, stages: int, programs: int) -> Layer:
    """Rolls strips that are `width` pixels wide down the image, `block` in each program."""
    return as_rolling_strips(layer, width, block, stages, programs)


def _tiled_candidates(layer: Layer) -> Iterator[Candidate]:
    if (steps := _steps_before_band(layer)) and _band_is_likely(layer):
        tiles = cheapest_tiles(apply_steps(layer, steps))
        for tile, block in zip(tiles, (128, 64) if layer.is_depthwise else (128,), strict=False):
            first = tile is tiles[0] and layer.is_depthwise
            priority = Priority.NEARLY_CERTAIN if first else Priority.PROMISING
            yield Candidate((*steps, (tiled_kernel, *tile, block)), priority)


@generated_rewrite(_tiled_candidates)
def tiled_kernel(layer: Layer, tile_height: int, tile_width: int, block: int) -> Layer:
    """Multiplies tiles of pixels by a band of any size, `block` tiles in each program."""
    return as_banded_tiles(layer, tile_height, tile_width, block)
