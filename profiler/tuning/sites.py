"""Describes the places where a model convolves, and intercepts its calls there."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from profiler.torch_compat import CONVOLUTION_OPS, TorchDispatchMode, example_sizes, make_fx
from profiler.tuning.layer import Layer

_NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_PACKETS = [getattr(torch.ops.aten, name) for name in _NAMES]  # An exported program calls these.
CONVOLUTION_FUNCTIONS = frozenset(
    [
        *(getattr(torch, name) for name in _NAMES),
        *(getattr(packet, overload) for packet in _PACKETS for overload in packet.overloads()),
    ]
)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter, type(None))


class Operand(NamedTuple):
    """The sizes and strides of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Operand":
        """Describes a tensor."""
        return cls(tuple(x.shape), x.stride())

    @classmethod
    def of_example(cls, x: Tensor) -> "Operand":
        """Describes a tensor whose sizes may be symbols, as it is in the call that is traced."""
        return cls(tuple(example_sizes(x.shape)), tuple(example_sizes(x.stride())))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a stretch of memory, in any order."""
        axes = sorted(it for it in zip(self.strides, self.shape, strict=True) if it[1] > 1)
        expected = accumulate((size for _, size in axes), mul, initial=1)
        return [stride for stride, _ in axes] == [*expected][:-1]

    def with_its_order(self, y: Tensor) -> Tensor:
        """Copies a tensor, which may have other sizes, if it lies otherwise in memory."""

        def order(like: Operand, least_size: int = 0) -> list[int]:
            axes = (axis for axis, size in enumerate(self.shape) if size >= least_size)
            return sorted(axes, key=lambda axis: (-like.strides[axis], self.shape[axis] == 1))

        wanted, given = order(self), Operand.of_example(y)
        if order(self, 2) == order(given, 2) and (given.is_dense or not self.is_dense):
            return y
        return y.permute(wanted).contiguous().permute([*map(wanted.index, range(y.dim()))])


class Site(NamedTuple):
    """A layer, whose tensors are zeros, and how its input and its output are laid out."""

    layer: Layer
    x: Operand
    y: Operand

    def empty(self, operand: Operand) -> Tensor:
        """Returns an uninitialised tensor in the layer's dtype."""
        return self.layer.weight.new_empty_strided(*operand)


class ConvolutionCall(NamedTuple):
    """All that decides how a convolution is computed. It is quick to make and to hash."""

    function: Callable[..., Tensor]
    x: Operand
    weight: Operand
    has_bias: bool
    settings: tuple[Any, ...]  # These are the stride, the padding and so on, as they were given.
    named_settings: tuple[tuple[str, Any], ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, function: Any, /, *args: Any, **keywords: Any) -> "ConvolutionCall":
        """Describes a call whose tensors already have the dtype that it computes in."""
        x, weight, bias, settings, named = split_arguments(*args, **keywords)
        return cls(
            function,
            Operand.of(x),
            Operand.of(weight),
            bias is not None,
            tuple(map(_hashable, settings)),
            tuple((name, _hashable(value)) for name, value in named.items()),
            x.dtype,
            x.device,
        )

    def as_written(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Makes the call."""
        return self.function(x, weight, bias, *self.settings, **dict(self.named_settings))

    def site(self) -> Site | None:
        """Returns None unless the call is one batched convolution, which uneven padding is not."""

        def call(weight: Tensor) -> Tensor:
            return self.as_written(weight.new_empty_strided(*self.x), weight, None)

        if 0 in self.x.shape or not self.dtype.is_floating_point:
            return None
        weight = torch.empty_strided(*self.weight, dtype=self.dtype, device=self.device).zero_()
        nodes = make_fx(call, tracing_mode="fake")(weight).graph.nodes
        _, *ops = (node for node in nodes if node.op == "call_function")
        if len(ops) != 1 or ops[0].target not in CONVOLUTION_OPS:
            return None
        y = ops[0].meta["val"]
        layer = layer_of(ops[0], weight, weight.new_zeros(y.size(1)) if self.has_bias else None)
        return Site(layer, self.x, Operand.of(y))


def layer_of(convolution: Node, weight: Tensor, bias: Tensor | None) -> Layer:
    """Returns a convolution's node in a graph of ATen ops as a layer, with these tensors.

    Sizes that are symbols become those of the call that was traced.
    """
    args: Any = convolution.args
    x, _, _, stride, padding, dilation, transposed, output_padding, groups = args[:9]

    def per_axis(sizes: list[int]) -> list[int]:
        return [*sizes] * (weight.dim() - 2) if len(sizes) == 1 else [*sizes]

    return Layer(
        input_shape=torch.Size(example_sizes(x.meta["val"].shape)),
        output_shape=torch.Size(example_sizes(convolution.meta["val"].shape)),
        weight=weight,
        bias=bias,
        stride=per_axis(stride),
        padding=per_axis(padding),
        dilation=per_axis(dilation),
        output_padding=per_axis(output_padding),
        transposed=transposed,
        groups=groups,
    )


def split_arguments(
    input: Any, weight: Any, bias: Any = None, *settings: Any, **named: Any
) -> tuple[Any, Any, Any, Sequence[Any], Mapping[str, Any]]:
    """Takes a convolution's arguments, and returns its three tensors and then its settings."""
    return input, weight, bias, settings, named


def autocast_to(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    """Casts a convolution's operands as autocast does, which leaves float64 alone."""
    return [
        x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x
        for x in tensors
    ]


# For a call, this returns a function of the input, the weight and the bias, or else None.
Replacements = Callable[[ConvolutionCall], Callable[..., Tensor] | None]


class _InterceptingFunctions(TorchFunctionMode):
    def __init__(self, find: Replacements) -> None:
        self._find = find

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in CONVOLUTION_FUNCTIONS:
            return func(*args, **(kwargs or {}))
        return _convolve(self._find, func, *split_arguments(*args, **(kwargs or {})))


class _InterceptingOps(TorchDispatchMode):
    """TorchScript calls no Python function. Autograd has seen an op before it arrives here."""

    def __init__(self, find: Replacements) -> None:
        super().__init__()
        self._find = find

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in CONVOLUTION_FUNCTIONS and func not in CONVOLUTION_OPS:
            return func(*args, **(kwargs or {}))
        with torch.no_grad():
            return _convolve(self._find, func, *split_arguments(*args, **(kwargs or {})))


def intercepting(find: Replacements, scripted: bool = False) -> Any:
    """Returns a context in which each convolution goes to what `find` returns for its call."""
    return _InterceptingOps(find) if scripted else _InterceptingFunctions(find)


def _convolve(
    find: Replacements, func: Any, x: Any, weight: Any, bias: Any, settings: Any, named: Any
) -> Any:
    if all(type(it) in _PLAIN_TENSORS for it in (x, weight, bias)) and x.layout == torch.strided:
        device = x.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            x, weight, bias = autocast_to(torch.get_autocast_dtype(device), x, weight, bias)
        others = [weight] if bias is None else [weight, bias]
        agree = all((it.dtype, it.device) == (x.dtype, x.device) for it in others)
        if agree and device in ("cpu", "cuda"):
            call = ConvolutionCall.of(func, x, weight, bias, *settings, **named)
            if replacement := find(call):
                return replacement(x, weight, bias)
    return func(x, weight, bias, *settings, **named)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
