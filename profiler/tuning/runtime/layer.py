"""A convolution with what follows it, as the rewrites see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Step = tuple[Any, ...]  # a rewrite, then its arguments


class NotExact(ValueError):
    """The rewrite would change what this layer computes."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise NotExact(f"this rewrite needs {what}")


class Form(NamedTuple):
    """A way to hold a tensor. Between layers that share one, nothing is converted."""

    enter: Callable[..., Tensor]
    leave: Callable[..., Tensor]
    args: tuple[Any, ...] = ()


def unchanged(x: Tensor, *_: object) -> Tensor:
    return x


def convolve(layer: "Layer", x: Tensor, z: Tensor | None) -> Tensor:
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
    return layer.finish(torch.convolution(x, layer.weight, layer.bias, *geometry, layer.groups), z)


@dataclass(frozen=True, eq=False)
class Layer:
    """activation(norm(conv(x)) + z). All but the convolution are optional."""

    input: Sequence[int]
    output: Sequence[int]
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int]
    transposed: bool
    groups: int
    norm: tuple[Any, ...] = ()  # mean, variance, scale, shift and epsilon
    residual: bool = False
    activation: tuple[Any, ...] = ()  # an in-place op, its arguments and its keywords
    takes: tuple[Form, ...] = ()  # the forms of x
    gives: tuple[Form, ...] = ()  # the forms of z and of the result
    compute: Callable[["Layer", Tensor, Tensor | None], Tensor] = convolve

    def __call__(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return self.compute(self, x, z)

    def finish(self, y: Tensor, z: Tensor | None) -> Tensor:
        if self.norm:
            mean, variance, scale, shift, epsilon = self.norm
            y = F.batch_norm(y, mean, variance, scale, shift, eps=epsilon)
        if z is not None:
            y += z
        if self.activation:
            op, args, keywords = self.activation
            op(y, *args, **keywords)
        return y

    def __str__(self) -> str:
        """A plan knows it by this."""
        sizes = [self.input, self.weight.shape, self.stride, self.padding, self.dilation]
        x, w, stride, pad, dilation = ("x".join(map(str, each)) for each in sizes)
        words = {
            f"{x} * {w} {str(self.weight.dtype).removeprefix('torch.')}": True,
            f"transposed to {'x'.join(map(str, self.output[2:]))}": self.transposed,
            f"stride {stride}": max(self.stride) > 1,
            f"pad {pad}": any(self.padding),
            f"dilation {dilation}": max(self.dilation) > 1,
            f"groups {self.groups}": self.groups > 1,
            "+bias": self.bias is not None,
            "+batch_norm": self.norm,
            "+add": self.residual,
            "".join(f"+{op.__name__[:-1]}" for op in self.activation[:1]): self.activation,
        }
        return " ".join(word for word, holds in words.items() if holds)


def rewritten(layer: Layer, steps: Sequence[Step]) -> Layer:
    for step, *args in steps:
        layer = step(layer, *args)
    return layer
