"""The geometry of a convolution along its height and its width, as the kernels need it."""

from typing import NamedTuple

from profiler.tuning.layer import Layer


class Axis(NamedTuple):
    """A convolution along its height or its width."""

    size: int = 1
    output_size: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    spread: int = 1  # The input's pixels count as this far apart, with zeros between them.

    @property
    def span(self) -> int:
        """The number of pixels from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1


def height_and_width(layer: Layer) -> tuple[Axis, Axis]:
    """Returns a layer's two axes. A 1-d layer has a height of 1.

    A transposed layer is described as a convolution of its spread input with its flipped weight.
    """
    sizes = layer.input_shape[2:], layer.output_shape[2:], layer.weight.shape[2:]
    axes = [*map(Axis, *sizes, layer.stride, layer.padding, layer.dilation)]
    if layer.transposed:
        axes = [a._replace(stride=1, padding=a.span - 1 - a.padding, spread=a.stride) for a in axes]
    return Axis() if len(axes) == 1 else axes[0], axes[-1]


def blocks_of(size: int, block: int) -> int:
    """Returns how many blocks it takes to cover this size."""
    return (size + block - 1) // block


def round_up(number: int, multiple: int) -> int:
    """Returns the nearest multiple that is at least as large."""
    return number + -number % multiple


def power_of_two(number: int) -> int:
    """Returns the nearest power of two that is at least as large, which Triton's sizes must be."""
    return 1 << (number - 1).bit_length()
