"""One convolution, and its arithmetic. What a trace cannot establish is None."""

from math import prod
from typing import Literal

import msgspec

Shape = tuple[int, ...]

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Convolution(msgspec.Struct, frozen=True, kw_only=True):
    """The shapes and arguments of one forward or backward convolution."""

    pass_: Literal["forward", "backward"] = msgspec.field(name="pass")
    input: Shape | None = None
    weight: Shape | None = None
    output: Shape | None = None
    stride: Shape | None = None
    padding: Shape | None = None
    dilation: Shape | None = None
    output_padding: Shape | None = None
    groups: int | None = None
    transposed: bool | None = None
    bias: bool | None = None
    dtype: str | None = None
    layout: str | None = None  # This is the layout that ran, which the input or the weight sets.
    gradients: tuple[str, ...] | None = None  # A backward pass computes "data", "weight" or both.
    fused: str | None = None  # The same op goes on to compute this, such as "add+relu".

    @property
    def depthwise(self) -> bool:
        """Whether each input channel is a group of its own."""
        return bool(self.input and self.groups and self.groups == self.input[1] > 1)

    @property
    def shapes(self) -> str | None:
        """The input's and the weight's shapes, such as "16×8×244×244 ∗ 8×8×3×3"."""
        if not self.input:
            return None
        weight = "×".join(map(str, self.weight)) if self.weight else "packed weight"
        return f"{'×'.join(map(str, self.input))} ∗ {weight}"

    @property
    def key(self) -> str:
        """Text that a row of the conv table shares with its calls."""
        return repr([getattr(self, name) for name in Convolution.__struct_fields__])

    def completed(self) -> "Convolution":
        """Returns a copy with the groups and the output shape filled in, where possible."""
        if not (self.input and self.weight):
            return self
        groups, output = self.groups, self.output
        channels_in, channels_out = self.input[1], output[1] if output else None
        grouped = {False: channels_in, True: channels_out, None: None}[self.transposed]
        if groups is None and grouped and self.weight[1] and grouped % self.weight[1] == 0:
            groups = grouped // self.weight[1]
        if output is None and groups and (sizes := self._output_sizes(self.input, self.weight)):
            channels = self.weight[1] * groups if self.transposed else self.weight[0]
            output = (self.input[0], channels, *sizes)
        return msgspec.structs.replace(self, groups=groups, output=output)

    def _output_sizes(self, input: Shape, weight: Shape) -> list[int] | None:
        if not (self.stride and self.padding and self.dilation) or self.transposed is None:
            return None
        spans = [d * (k - 1) + 1 for d, k in zip(self.dilation, weight[2:], strict=True)]
        axes = list(zip(input[2:], spans, self.stride, self.padding, strict=True))
        if not self.transposed:
            sizes = [(n + 2 * p - span) // s + 1 for n, span, s, p in axes]
        elif self.output_padding:
            extras = zip(axes, self.output_padding, strict=True)
            sizes = [(n - 1) * s - 2 * p + span + extra for (n, span, s, p), extra in extras]
        else:
            return None
        return sizes if min(sizes) > 0 else None

    def flops_per_call(self) -> int | None:
        """Counts a multiply-add as 2, by the direct method. A gradient costs a forward pass."""
        if not (self.input and self.weight and self.output):
            return None
        if self.transposed is None and self.input[2:] != self.output[2:]:
            return None
        positions = self.input if self.transposed else self.output
        forward = 2 * positions[0] * prod(positions[2:]) * prod(self.weight)
        if self.pass_ == "forward":
            return forward
        return None if self.gradients is None else forward * len(self.gradients)

    def least_bytes_per_call(self) -> int | None:
        """Counts each tensor that the call needs as read or written once."""
        size = ITEM_BYTES.get(self.dtype or "")
        if not (self.input and self.weight and self.output and size):
            return None
        read = prod(self.input)
        if not self.transposed:  # A stride wider than the kernel skips part of the input.
            axes = zip(self.input[2:], self.output[2:], self.weight[2:], strict=True)
            read = prod(self.input[:2]) * prod(min(n, out * k) for n, out, k in axes)
        weight, output = prod(self.weight), prod(self.output)
        if self.pass_ == "forward":
            residual = output if "add" in (self.fused or "") else 0
            return size * (read + weight + output + residual + (self.output[1] if self.bias else 0))
        if self.gradients is None:
            return None
        moved = {"data": weight + prod(self.input), "weight": read + weight}
        return size * (output + sum(moved[gradient] for gradient in self.gradients))
