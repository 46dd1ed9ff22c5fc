"""A convolution and the ops that follow it, as the rewrites see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from profiler.workload.building import name_of_dtype

CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class TensorTransform(NamedTuple):
    """A reversible change to how a tensor is stored, such as its layout or its padding.

    If one layer's output and the next layer's input share a transform, it is never undone.
    """

    forward: Callable[..., Any]  # This may also return a list of parts.
    inverse: Callable[..., Tensor]
    args: tuple[Any, ...] = ()  # Both functions get these after the tensor.


class Transforms(NamedTuple):
    """The transforms that turn a graph's tensors into those that a layer reads and writes."""

    inputs: tuple[TensorTransform, ...]
    outputs: tuple[TensorTransform, ...]


def unchanged(x: Tensor, *_: object) -> Tensor:
    """The inverse of a transform that changes only strides."""
    return x


def convolve(layer: "Layer", x: Tensor, residual: Tensor | None) -> Tensor:
    """Computes a layer with torch's own convolution."""
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
    y = torch.convolution(x, layer.weight, layer.bias, *geometry, layer.groups)
    return layer.epilogue(y, residual)


@dataclass(frozen=True, eq=False)
class Layer:
    """Computes activation(norm(conv(x)) + residual). All but the convolution are optional.

    An activation before it and a pixel shuffle after it are computed with its transforms.
    """

    input_shape: Sequence[int]
    output_shape: Sequence[int]
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int]
    transposed: bool
    groups: int
    norm: tuple[Any, ...] = ()  # A batch norm's mean, variance, scale, shift and epsilon.
    has_residual: bool = False
    residual_slope: float = 1.0  # The residual first passes through a leaky relu with this slope.
    activation: tuple[Any, ...] = ()  # An in-place op, its arguments and its keywords.
    input_activation: tuple[Any, ...] = ()  # This is applied to the input, and has the same form.
    input_parts: tuple[int, ...] = ()  # Its input is a concatenation of so many channels each.
    shuffle: int = 1  # This is the factor of a pixel shuffle. `output_shape` is from before that.
    # A group or instance norm follows, and still needs a pass over the output for its statistics.
    feeds_norm: bool = False
    has_sums: bool = False  # `compute` returns the output and its sums by channel, for that norm.
    input_transforms: tuple[TensorTransform, ...] = ()
    output_transforms: tuple[TensorTransform, ...] = ()  # The residual has these too.
    # Each is an axis, and the channels that are padding at its last position. They are set to zero,
    # since the next layer may read them.
    edge_masks: tuple[tuple[int, Tensor], ...] = ()
    compute: Callable[["Layer", Tensor, Tensor | None], Any] = convolve

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Computes the layer on tensors to which its transforms have been applied."""
        result = self.compute(self, x, residual)
        y: Tensor = result[0] if self.has_sums else result
        for axis, channels in self.edge_masks:
            y.narrow(axis, -1, 1).masked_fill_(channels.view(-1, *[1] * len(self.stride)), 0)
        return y

    def add_bias(self, y: Tensor) -> Tensor:
        """Adds the bias in place, for a way of computing that has not added it."""
        return y if self.bias is None else y.add_(self.bias.view(-1, *[1] * len(self.stride)))

    def epilogue(self, y: Tensor, residual: Tensor | None) -> Tensor:
        """Applies the batch norm, the add and the activation to the convolution's output."""
        if self.norm:
            mean, variance, scale, shift, epsilon = self.norm
            y = F.batch_norm(y, mean, variance, scale, shift, eps=epsilon)
        if residual is not None:
            slope = self.residual_slope
            y += residual if slope == 1 else F.leaky_relu(residual, slope)
        if self.activation:
            op, args, keywords = self.activation
            op(y, *args, **keywords)
        return y

    @property
    def transforms(self) -> Transforms:
        """Its own transforms, after those that stand for an activation before it or a shuffle."""
        inputs, outputs = self.input_transforms, self.output_transforms
        if self.input_activation:
            name, (_, args, keywords) = (
                activation_name(self.input_activation),
                self.input_activation,
            )
            first = TensorTransform(_activated, unchanged, (name, args, *keywords.items()))
            inputs = first, *inputs
        if self.shuffle > 1:
            outputs = TensorTransform(F.pixel_unshuffle, F.pixel_shuffle, (self.shuffle,)), *outputs
        return Transforms(inputs, outputs)

    @property
    def add_name(self) -> str:
        """The name of its residual add, in reports and in the names of ops."""
        return "add" if self.residual_slope == 1 else "leaky_add"

    @property
    def is_depthwise(self) -> bool:
        """Whether each of several channels is convolved by itself, into one channel."""
        return 1 < self.groups == self.input_shape[1] == self.output_shape[1]

    @property
    def is_grouped(self) -> bool:
        """Whether it has several groups, and is not depthwise."""
        return self.groups > 1 and not self.is_depthwise

    @property
    def kernel_spans(self) -> list[int]:
        """For each axis, the number of pixels from the dilated kernel's first tap to its last."""
        axes = zip(self.weight.shape[2:], self.dilation, strict=True)
        return [(taps - 1) * dilation + 1 for taps, dilation in axes]

    @property
    def tensors(self) -> list[Tensor]:
        """All that it computes with beside its input and its residual."""
        values = self.weight, self.bias, *self.norm, *(mask for _, mask in self.edge_masks)
        return [value for value in values if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Layer":
        """Returns the same layer with these in the place of its `tensors`."""
        remaining = iter(tensors)

        def swapped(value: Any) -> Any:
            return next(remaining) if isinstance(value, Tensor) else value

        return replace(
            self,
            weight=swapped(self.weight),
            bias=swapped(self.bias),
            norm=tuple(map(swapped, self.norm)),
            edge_masks=tuple((axis, swapped(mask)) for axis, mask in self.edge_masks),
        )

    @property
    def epilogue_names(self) -> tuple[str, ...]:
        """What follows the convolution, such as ("bias", "relu")."""
        has: dict[str, object] = {
            "bias": self.bias is not None,
            "batch_norm": self.norm,
            self.add_name: self.has_residual,
        }
        has[activation_name(self.activation)] = self.activation
        return tuple(name for name in has if has[name])

    @property
    def neighbour_names(self) -> tuple[str, ...]:
        """The other ops that a kernel could take over, such as ("relu before",)."""
        has = {
            f"{activation_name(self.input_activation)} before": self.input_activation,
            f"cat of {'+'.join(map(str, self.input_parts))} before": self.input_parts,
            f"pixel_shuffle {self.shuffle}": self.shuffle > 1,
            "statistics": self.feeds_norm,
        }
        return tuple(name for name in has if has[name])

    @property
    def convolution_name(self) -> str:
        """Describes the convolution alone, with its whole input."""
        words = {
            f"{_sizes(self.input_shape)} * {_sizes(self.weight.shape)}": True,
            name_of_dtype(self.weight.dtype): True,
            f"transposed to {_sizes(self.output_shape[2:])}": self.transposed,
            f"stride {_sizes(self.stride)}": max(self.stride) > 1,
            f"pad {_sizes(self.padding)}": any(self.padding),
            f"dilation {_sizes(self.dilation)}": max(self.dilation) > 1,
            f"groups {self.groups}": self.groups > 1,
        }
        return " ".join(word for word in words if words[word])

    def __str__(self) -> str:
        """Describes the layer, as reports show it."""
        return " +".join([self.convolution_name, *self.epilogue_names, *self.neighbour_names])

    @property
    def identity(self) -> tuple[str, ...]:
        """Two layers with the same identity and the same tensors compute the same."""
        settings = self.activation, self.input_activation, self.norm[4:], self.residual_slope
        return str(self), *map(str, settings)


def activation_name(activation: tuple[Any, ...]) -> str:
    """Returns a name such as "relu" for a layer's activation, or "" if it has none."""
    return str(activation[0].__name__).removesuffix("_") if activation else ""


def _activated(x: Tensor, name: str, args: Sequence[Any], *keywords: tuple[str, Any]) -> Any:
    return getattr(torch.ops.aten, name)(x, *args, **dict(keywords))


def restride(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns the same values with these strides. It copies only if the memory order differs."""
    if x.stride() == strides:
        return x
    if all(a == b or size == 1 for a, b, size in zip(x.stride(), strides, x.shape, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def to_channels_last(x: Tensor) -> Tensor:
    """Returns the tensor with its channels last in memory, for any number of dimensions."""
    if x.dim() in CHANNELS_LAST_FORMATS:  # A compiler fuses this form more readily.
        return x.contiguous(memory_format=CHANNELS_LAST_FORMATS[x.dim()])
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def transform_operands(layer: Layer, operands: Sequence[Tensor]) -> list[Tensor]:
    """Converts a layer's input, and its residual if it has one, to the form that it takes."""
    results = []
    for x, transforms in zip(operands, layer.transforms, strict=False):
        for transform in transforms:
            x = transform.forward(x, *transform.args)
        results.append(x)
    return results


def call_with_conversions(layer: Layer, operands: Sequence[Tensor]) -> Tensor:
    """Computes a rewritten layer from ordinary tensors, and converts its output back."""
    y = layer(*transform_operands(layer, operands))
    for transform in reversed(layer.transforms.outputs):
        y = transform.inverse(y, *transform.args)
    return y


def _sizes(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
