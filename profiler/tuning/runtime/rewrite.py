"""The records that describe a rewrite. The search, the emitted file and the report read them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from torch import Tensor

from profiler.tuning.runtime.layer import Layer

Step = tuple[Any, ...]  # A `LayerRewrite`, followed by its arguments.
Steps = tuple[Step, ...]
FlatFunction = Callable[..., list[Tensor]]  # It takes the input tensors, and returns the outputs.


class NotExact(ValueError):
    """The rewrite would change what this layer computes."""


def require(condition: object, what: str) -> None:
    """Raises `NotExact` unless the condition holds. `what` completes "this rewrite needs …"."""
    if not condition:
        raise NotExact(f"this rewrite needs {what}")


class Pass(StrEnum):
    """The three computations of a convolution in training."""

    OUTPUT = "output"
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"


class Priority(IntEnum):
    """The order in which a layer's candidates are tried. A short budget may end after the first."""

    NEARLY_CERTAIN = 0
    USUAL = 1
    PROMISING = 2
    LAST_RESORT = 3


class Candidate(NamedTuple):
    """A sequence of rewrites that is worth timing on a layer."""

    steps: Steps
    priority: Priority = Priority.PROMISING
    fuse: bool = False  # A rewrite that fuses the epilogue is appended, if one is exact.


class _Named:
    """A rewrite has its function's name, and like a function it is pickled by that name."""

    transform: Callable[..., Any]

    def __post_init__(self) -> None:
        vars(self)["__module__"] = self.transform.__module__

    def __reduce__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The name that reports and emitted files use."""
        return self.transform.__name__


@dataclass(frozen=True, eq=False)
class LayerRewrite(_Named):
    """A change to how one layer is computed. Calling it returns the changed layer."""

    transform: Callable[..., Layer]  # This raises `NotExact` for a layer that it does not suit.
    candidates: Callable[[Layer], Iterable[Candidate]] = lambda layer: ()
    # Given the layer and the dtype that --allow names, this returns steps to begin every candidate.
    prefix: Callable[[Layer, str | None], Steps] = lambda layer, allowed_dtype: ()
    unsafe_for: Callable[[Layer], bool] = lambda layer: False
    fuses_epilogue: bool = False
    copies_input: bool = False  # Its transforms cost a copy even between channels-last layers.
    copies_output: bool = False
    includes_bias: bool = False  # The bias needs no pass of its own.
    replaces_convolution: bool = False  # The layer no longer runs one of cuDNN's convolutions.
    generated: bool = False  # It runs one of our own kernels, which need Triton.
    computes: Pass = Pass.OUTPUT  # The changed layer returns this.

    def __call__(self, layer: Layer, *args: Any) -> Layer:
        """Returns the rewritten layer."""
        return self.transform(layer, *args)


@dataclass(frozen=True, eq=False)
class CallRewrite(_Named):
    """A change to how a whole call is run. Calling it returns the wrapped function."""

    transform: Callable[[Any, list[Tensor]], FlatFunction]
    applies: Callable[[list[Tensor]], bool]  # This gets every tensor that the call computes with.
    autotunes: bool = False  # It runs each of cuDNN's kernels for each convolution.
    keeps_input_copies: bool = False
    compiles: bool = False
    starts_from_source: bool = False  # It gets the `Captured` call, and ignores the plan's layers.

    def __call__(self, fn: Any, examples: list[Tensor]) -> FlatFunction:
        """Returns `fn`, wrapped for inputs like the examples."""
        return self.transform(fn, examples)


def layer_rewrite(**fields: Any) -> Callable[[Callable[..., Layer]], LayerRewrite]:
    """Turns the decorated function into a `LayerRewrite` with these fields."""
    return lambda transform: LayerRewrite(transform, **fields)


def generated_rewrite(
    candidates: Callable[[Layer], Iterable[Candidate]],
) -> Callable[[Callable[..., Layer]], LayerRewrite]:
    """Like `layer_rewrite`, for a function that gives the whole layer to a generated kernel."""
    return layer_rewrite(
        candidates=candidates, generated=True, fuses_epilogue=True, replaces_convolution=True
    )


def call_rewrite(**fields: Any) -> Callable[[Callable[..., FlatFunction]], CallRewrite]:
    """Turns the decorated function into a `CallRewrite` with these fields."""
    return lambda transform: CallRewrite(transform, **fields)


def apply_steps(layer: Layer, steps: Sequence[Step]) -> Layer:
    """Returns the layer after each rewrite in turn."""
    for rewrite, *args in steps:
        layer = rewrite(layer, *args)
    return layer


def apply_exact_steps(layer: Layer, steps: Sequence[Step]) -> Layer:
    """Like `apply_steps`, but leaves out each step that this size, dtype or device rules out."""
    for rewrite, *args in steps:
        with suppress(NotExact):
            layer = layer if rewrite.unsafe_for(layer) else rewrite(layer, *args)
    return layer


def is_exact(layer: Layer, steps: Sequence[Step]) -> bool:
    """Returns whether every rewrite accepts the layer that the one before it leaves."""
    try:
        apply_steps(layer, steps)
    except NotExact:
        return False
    return True


def channels_per_vector(layer: Layer) -> int:
    """Returns how many channels the fastest kernels load at once, which is 16 bytes' worth."""
    return max(16 // layer.weight.element_size(), 4)
