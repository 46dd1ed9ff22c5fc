"""What tuning found, as a run records it. docs/formats.md describes each key."""

from typing import Literal

import msgspec


class Try(msgspec.Struct, kw_only=True):
    """One candidate that was tried, on one distinct layer or on the whole call."""

    layer: str | None
    rewrites: list[str]
    outcome: Literal["won", "slower", "wrong", "failed"] = "failed"
    reason: str | None = None
    time_us: float | None = None  # For a layer, this leaves out its conversions.
    converted_us: float | None = None  # This includes converting from the original layout and back.
    relative_error: float | None = None
    bare_us: float | None = None  # This also leaves out the epilogue, which a compiler would fuse.
    example: str | None = None  # The inputs, if this try is for a further example.

    @property
    def key(self) -> tuple[str | None, ...]:
        """What identifies this try within a search."""
        return self.example, self.layer, *self.rewrites


class TunedLayer(msgspec.Struct, kw_only=True):
    """The rewrites that one distinct layer got, and its time before and after."""

    layer: str
    count: int
    rewrites: list[str]
    original_us: float | None
    tuned_us: float | None
    relative_error: float | None
    moved_to_tf32: bool


class Tuning(msgspec.Struct, kw_only=True):
    """The record of the search for one example."""

    allow: str | None
    budget_s: float
    seconds: float = 0
    kept_original: bool = True
    rewrites: list[str] = []  # These apply to the whole call.
    layers: list[TunedLayer] = []
    # These four compare the best candidate with the original, timed in turns.
    original_us: float | None = None
    tuned_us: float | None = None
    gain: float | None = None
    noise: float | None = None
    original_memory_bytes: int | None = None
    tuned_memory_bytes: int | None = None
    relative_error: float | None = None
    reference: str | None = None
    tries: list[Try] = []
    untried: int = 0
    notes: list[str] = []
    file: str | None = None
    inputs: str | None = None
    recipe_us: float | None = None  # The expert's recipe, if it was tried and is right.
    recipe_compile_s: float | None = None
    stopped: str | None = None  # Why the budget ended the search before its tries.
    also: list["Tuning"] = []  # The searches for the further examples.
    training: bool = False  # The call is a training step, and each layer is one pass of a layer.
    # These are the forward pass's part of a step.
    original_forward_us: float | None = None
    tuned_forward_us: float | None = None

    @property
    def used(self) -> list[str]:
        """The name of each rewrite that won somewhere."""
        steps = [step for layer in self.layers for step in layer.rewrites]
        return list(dict.fromkeys(steps + self.rewrites))
