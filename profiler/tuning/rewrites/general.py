"""The general kernel is exact for any layer, at any size. It is slow for a depthwise one."""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.card import card_of
from profiler.tuning.kernels.general_launch import as_general_product, can_use_descriptor
from profiler.tuning.kernels.geometry import blocks_of, power_of_two
from profiler.tuning.kernels.launch import MAX_KERNEL_ELEMENTS, MIN_DOT_SIZE, gets_tensor_cores
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Priority, Steps, layer_rewrite, require
from profiler.tuning.rewrites.layout import channels_last

# With 256 channels in a block, such a kernel has given wrong results under Triton 3.6.
_MAX_BLOCK = 128
_MIN_WIDE_CHANNELS = 32


def general_steps(layer: Layer) -> list[Steps]:
    """Returns the configurations that are worth timing on a layer, the likeliest first."""
    if layer.input_shape[1] == layer.groups > 1 or not gets_tensor_cores(layer):
        return []
    outputs = layer.output_shape[1] // layer.groups
    channels = min(max(power_of_two(outputs), MIN_DOT_SIZE), _MAX_BLOCK)
    pixels = layer.output_shape[0] * prod(layer.output_shape[2:])
    programs = blocks_of(pixels, _MAX_BLOCK) * blocks_of(outputs, channels) * layer.groups
    blocks = [(_MAX_BLOCK, channels), (64, min(channels, 64))]
    if programs < card_of(layer.weight.device).multiprocessors:
        blocks.reverse()
    loads = ["tiles", "plain"] if can_use_descriptor(layer) else ["plain"]
    choices = [(*blocks[0], it) for it in loads] + [(*blocks[1], loads[0])]
    return [((channels_last,), (general_kernel, *it)) for it in choices]


def _candidates(layer: Layer) -> Iterator[Candidate]:
    """At a size that it has planned for, cuDNN is slow on grouped layers.

    On a wide layer it is a little faster, so the kernel wins only by the pass that it saves.
    """
    if layer.groups > 1:
        for index, steps in enumerate(general_steps(layer)):
            yield Candidate(steps, Priority.PROMISING if index else Priority.NEARLY_CERTAIN)
    elif layer.input_shape[1] >= _MIN_WIDE_CHANNELS and prod(layer.weight.shape[2:]) > 1:
        cudnn_can_fuse = len(layer.stride) > 1 and "relu" in layer.epilogue_names
        if layer.transposed or (layer.epilogue_names and not cudnn_can_fuse):
            yield from map(Candidate, general_steps(layer)[:2])


@layer_rewrite(
    candidates=_candidates,
    generated=True,
    fuses_epilogue=True,
    replaces_convolution=True,
    takes_any_size=True,
)
def general_kernel(layer: Layer, block_pixels: int, block_channels: int, loads: str) -> Layer:
    """Multiplies blocks of pixels by each tap's weight. `loads` may ask for a tensor descriptor."""
    if layer.has_residual or layer.activation:  # A bare layer's op leaves a huge input to torch.
        sizes = prod(layer.input_shape), prod(layer.output_shape)
        require(max(sizes) <= MAX_KERNEL_ELEMENTS, "tensors that 32 bits can index")
    return as_general_product(layer, block_pixels, block_channels, loads == "tiles")
