"""Turns a weight into the banded matrix that takes a window of inputs to a tile of outputs.

Memory is seen as (image, group, row, column, channel of the group). That is channels last for a
layer with one group, and contiguous for a depthwise layer, whose band is a Toeplitz matrix.
A grouped layer is in channels last, and the rolling kernel skips the other groups' channels.
"""

from math import gcd
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.tuning.kernels.geometry import Axis, blocks_of, height_and_width, round_up
from profiler.tuning.layer import Layer


class Window(NamedTuple):
    """The input pixels that one tile reads along an axis."""

    axis: Axis
    tile: int
    before: int  # The first tile's window starts this many pixels before the input.
    size: int

    @property
    def tiles(self) -> int:
        """The number of tiles along the axis."""
        return blocks_of(self.axis.output_size, self.tile)

    def taps(self, device: torch.device) -> Tensor:
        """Returns which tap joins each pixel of a tile to each of its window, or -1 for none."""
        axis = self.axis
        inputs = torch.arange(self.size, device=device) - self.before + axis.padding
        distance = inputs - axis.stride * torch.arange(self.tile, device=device)[:, None]
        tap = distance // axis.dilation
        return tap.where((distance % axis.dilation == 0) & (tap >= 0) & (tap < axis.taps), -1)


def window_along(axis: Axis, tile: int, alignment: int = 1) -> Window:
    """Returns the window of a tile. It starts and ends on a multiple of `alignment` pixels."""
    end = (tile - 1) * axis.stride + axis.span - axis.padding
    if tile >= axis.output_size:  # The only tile need not multiply the padding.
        return Window(axis, tile, 0, round_up(max(min(end, axis.size), 1), alignment))
    before = round_up(axis.padding, alignment)
    return Window(axis, tile, before, round_up(before + end, alignment))


def window_across(layer: Layer, tile: int) -> Window:
    """Returns the window along the width, aligned so that it loads in the widest vectors."""
    axis, channels = height_and_width(layer)[1], layer.weight.size(1)
    vector = gcd(16 // layer.weight.itemsize, axis.size * channels, tile * axis.stride * channels)
    if layer.is_grouped:  # Other groups lie between its pixels, so no load can span two of them.
        vector = 1
    return window_along(axis, tile, vector // gcd(vector, channels))


def banded_weight(layer: Layer, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns a tensor of (group, row of a tile, element of that row, element of the window).

    `rows` and `columns` are the taps of the two axes, as `Window.taps` gives them.
    """
    weight = layer.weight if layer.weight.dim() == 4 else layer.weight.unsqueeze(2)
    # The tap -1 picks the zeros that are appended here.
    picked = F.pad(weight, (0, 1, 0, 1))[:, :, rows[:, None, :, None], columns[None, :, None, :]]
    # Its axes become the group; a tile's row, column and channel; and the same three of a window.
    band: Tensor = picked.unflatten(0, (layer.groups, -1)).permute(0, 3, 4, 1, 5, 6, 2)
    return band.flatten(4).flatten(2, 3)
