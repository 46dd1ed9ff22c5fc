"""The records that describe a rewrite. The search and the runtime read them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from profiler.tuning.layer import Layer

Step = tuple[Any, ...]  # A `LayerRewrite`, followed by its arguments.
Steps = tuple[Step, ...]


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


@dataclass(frozen=True, eq=False)
class LayerRewrite:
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
    takes_any_size: bool = False  # The changed layer also computes inputs of other sizes.
    needs_allowing: bool = False  # It is not exact, so `--allow` must name it.
    computes: Pass = Pass.OUTPUT  # The changed layer returns this.

    @property
    def name(self) -> str:
        """The name that reports and plans use."""
        return self.transform.__name__

    def __call__(self, layer: Layer, *args: Any) -> Layer:
        """Returns the rewritten layer."""
        return self.transform(layer, *args)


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


def apply_steps(layer: Layer, steps: Sequence[Step]) -> Layer:
    """Returns the layer after each rewrite in turn."""
    for rewrite, *args in steps:
        layer = rewrite(layer, *args)
    return layer


def exact_steps(layer: Layer, steps: Sequence[Step]) -> Steps:
    """Leaves out each step that this layer's size, dtype or device rules out."""
    kept = []
    for step in steps:
        with suppress(NotExact):
            if not step[0].unsafe_for(layer):
                layer = apply_steps(layer, [step])
                kept.append(step)
    return tuple(kept)


def is_generated(steps: Steps) -> bool:
    """Returns whether these steps end in a generated kernel."""
    return any(rewrite.generated for rewrite, *_ in steps)


def rewrites_in(steps: Iterable[Step]) -> list[LayerRewrite]:
    """Returns the rewrite of each step, without its arguments."""
    return [step[0] for step in steps]


def step_names(steps: Iterable[Step]) -> list[str]:
    """Returns each step as a report shows it, such as "fold_width 4"."""
    return [" ".join([rewrite.name, *map(str, args)]) for rewrite, *args in steps]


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
