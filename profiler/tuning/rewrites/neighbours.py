"""The general kernel can take over ops beside a layer, each of which would be a pass of its own.

These rewrites follow `general_kernel`. They are exact where only the layout has changed before it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import gcd

import torch
from torch import Tensor

from profiler.tuning.kernels.general_launch import GeneralCall
from profiler.tuning.kernels.general_setup import input_activation_constants, with_constants
from profiler.tuning.kernels.launch import MIN_DOT_SIZE
from profiler.tuning.layer import Layer, TensorTransform, to_channels_last
from profiler.tuning.rewrite import layer_rewrite, require
from profiler.tuning.rewrites.layout import changes_only_layout


def _require_general_kernel(layer: Layer) -> dict[str, int]:
    """Raises `NotExact` unless the kernel has the model's own channels. Returns its constants."""
    require(isinstance(layer.compute, GeneralCall), "the general kernel")
    transforms = *layer.input_transforms, *layer.output_transforms
    require(all(map(changes_only_layout, transforms)), "a layer with its own channels")
    assert isinstance(layer.compute, GeneralCall)
    return layer.compute.launch.constants


@layer_rewrite(generated=True, takes_any_size=True)
def fuse_input_activation(layer: Layer) -> Layer:
    """Applies the activation before the layer to each block that the kernel loads."""
    require(layer.input_activation, "an activation before it")
    _require_general_kernel(layer)
    constants = input_activation_constants(layer.input_activation)
    return with_constants(replace(layer, input_activation=()), constants)


@layer_rewrite(generated=True, takes_any_size=True)
def fuse_pixel_shuffle(layer: Layer) -> Layer:
    """Stores each pixel's outputs as a square of the large image."""
    require(layer.shuffle > 1 and layer.groups == 1, "one group, and a pixel shuffle after it")
    is_upright = _require_general_kernel(layer)["HAS_DEPTH"]
    require(not is_upright, "rows of outputs that lie along the height")

    def by_place(x: Tensor, axis: int) -> Tensor:
        """Torch has a pixel's place in its square last among the channels, and the kernel first."""
        split: Tensor = x.unflatten(axis, (-1, layer.shuffle**2))
        return split.transpose(axis, axis + 1).flatten(axis, axis + 1)

    weight = by_place(layer.weight, int(layer.transposed))
    bias = None if layer.bias is None else by_place(layer.bias, 0)
    shuffled = replace(layer, weight=weight, bias=bias, shuffle=1)
    return with_constants(shuffled, {"SHUFFLE": layer.shuffle})


def split_channels(x: Tensor, *channels: int) -> list[Tensor]:
    """Returns the parts of a concatenation. A graph uses the original parts instead."""
    return [*map(to_channels_last, x.split_with_sizes(channels, 1))]


def _join_channels(parts: Sequence[Tensor], *channels: int) -> Tensor:
    return torch.cat([*parts], 1)


@layer_rewrite(generated=True, takes_any_size=True)
def fuse_concatenation(layer: Layer) -> Layer:
    """Reads each part of a concatenation where it lies, so that the whole is never written."""
    require(layer.input_parts and layer.groups == 1, "one group, and a concatenation before it")
    step = gcd(_require_general_kernel(layer)["BLOCK_K"], *layer.input_parts)
    require(step >= MIN_DOT_SIZE, f"parts whose channels are multiples of {MIN_DOT_SIZE}")
    split = TensorTransform(split_channels, _join_channels, layer.input_parts)
    constants = {"PART_STARTS": [*accumulate(layer.input_parts)], "BLOCK_K": step}
    layer = replace(layer, input_parts=(), input_transforms=(*layer.input_transforms, split))
    return with_constants(layer, constants)
