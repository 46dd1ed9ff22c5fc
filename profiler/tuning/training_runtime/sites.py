"""Describes one call of a convolution in a user's code, without its tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.matching import match_convolution
from profiler.tuning.runtime.torch_private import make_fx

CONVOLUTION_FUNCTIONS = frozenset(
    getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)
)


class Operand(NamedTuple):
    """The sizes and strides of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Site(NamedTuple):
    """All that decides how a convolution is computed. It is quick to make and to hash."""

    function: Callable[..., Tensor]
    x: Operand
    weight: Operand
    has_bias: bool
    settings: tuple[Any, ...]  # These are the stride, the padding and so on, as they were given.
    named_settings: tuple[tuple[str, Any], ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self, operand: Operand) -> Tensor:
        """Returns an uninitialised tensor."""
        return torch.empty_strided(*operand, dtype=self.dtype, device=self.device)

    def as_layer(self) -> tuple[Layer, Operand] | None:
        """Returns the layer, with weights of zero, and its output.

        Returns None unless the call is one batched convolution, which uneven padding is not.
        """

        def call(weight: Tensor) -> Tensor:
            x = weight.new_empty_strided(*self.x)
            return self.function(x, weight, None, *self.settings, **dict(self.named_settings))

        weight = self.empty(self.weight).zero_()
        nodes = make_fx(call, tracing_mode="fake")(weight).graph.nodes
        ops = [node for node in nodes if node.op == "call_function"]
        if [node.target for node in ops[1:]] != [torch.ops.aten.convolution.default]:
            return None
        layer, y = match_convolution(ops[1], lambda node: node and weight).layer, ops[1].meta["val"]
        bias = weight.new_zeros(y.size(1)) if self.has_bias else None
        return layer.with_weights(weight, bias), operand_of(y)


def operand_of(x: Tensor) -> Operand:
    """Describes a tensor."""
    return Operand(tuple(x.shape), x.stride())


def split_arguments(
    input: Any, weight: Any, bias: Any = None, *settings: Any, **named: Any
) -> tuple[Any, Any, Any, Sequence[Any], Mapping[str, Any]]:
    """Takes a convolution's arguments, and returns its three tensors and then its settings."""
    return input, weight, bias, settings, named


def site_of(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Sequence[Any],
    named: Mapping[str, Any],
) -> Site:
    """Describes a call whose tensors already have the dtype that it computes in."""
    return Site(
        function,
        operand_of(x),
        operand_of(weight),
        bias is not None,
        tuple(map(_hashable, settings)),
        tuple((name, _hashable(value)) for name, value in named.items()),
        x.dtype,
        x.device,
    )


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
