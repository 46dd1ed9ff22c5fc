"""The generated kernel for 1×1 layers is exact for one group, with no stride or padding."""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.geometry import blocks_of
from profiler.tuning.kernels.launch import gets_tensor_cores
from profiler.tuning.kernels.pointwise import as_pointwise_product, is_pointwise
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Priority, generated_rewrite
from profiler.tuning.rewrites.layout import channels_last

_POINTWISE_BLOCKS = [(128, 32), (128, 64), (64, 128), (64, 32)]
_BLOCK_EDGE_COST = 14  # Loading a block's operands costs as much as this many more of its rows.


def _pointwise_candidates(layer: Layer) -> Iterator[Candidate]:
    if not (is_pointwise(layer) and gets_tensor_cores(layer)):
        return
    pixels = layer.input_shape[0] * prod(layer.input_shape[2:])
    enough = 2 * card_of(layer.weight.device).multiprocessors

    def programs(block: tuple[int, int]) -> int:
        return blocks_of(pixels, block[0]) * blocks_of(layer.output_shape[1], block[1])

    def cost(block: tuple[int, int]) -> int:
        return max(programs(block), enough) * prod(size + _BLOCK_EDGE_COST for size in block)

    best, second, *_ = sorted(_POINTWISE_BLOCKS, key=cost)
    yield Candidate(((channels_last,), (pointwise_kernel, *best)), Priority.USUAL)
    if programs(best) >= enough:  # A smaller layer takes as long as its launch with any block.
        yield Candidate(((channels_last,), (pointwise_kernel, *second)))


@generated_rewrite(_pointwise_candidates)
def pointwise_kernel(layer: Layer, block_pixels: int, block_channels: int) -> Layer:
    """Multiplies blocks of pixels by the weight, and finishes each before it is stored."""
    return as_pointwise_product(layer, block_pixels, block_channels)
