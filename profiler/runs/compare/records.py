"""What a comparison holds. docs/formats.md describes each key."""

from typing import Literal

import msgspec

from profiler.runs.records import Params, Value
from profiler.version import FORMAT_VERSION

NO_MEMORY = "its peak memory is unknown"


class KernelDelta(msgspec.Struct):
    """One kernel's time on each side."""

    name: str
    label: str
    a_us: float
    b_us: float


class Pair(msgspec.Struct, kw_only=True):
    """A case that both sides measured."""

    params: Params
    variant: str
    a_us: float
    b_us: float
    ratio: float
    noise: float | None  # This is a share of the faster time.
    verdict: Literal["faster", "slower", "same"]
    fails: bool
    cause: str | None
    kernels: list[KernelDelta]  # These ran on one side only, or moved by more than the noise.
    unequal_work: bool
    conclusive: bool = True  # A row that is not conclusive fails only a strict gate.
    doubt: str | None = None  # This says why a row is not conclusive.
    a_warnings: list[str] = []
    b_warnings: list[str] = []
    more_work: str | None = None  # This much more work explains the slowdown on any machine.
    a_peak_bytes: int | None = None
    b_peak_bytes: int | None = None
    fails_memory: bool = False

    @property
    def memory_ratio(self) -> float | None:
        """B's peak memory divided by A's, if both are known."""
        known = self.a_peak_bytes and self.b_peak_bytes
        return (self.b_peak_bytes or 0) / (self.a_peak_bytes or 1) if known else None


class Unmatched(msgspec.Struct, kw_only=True):
    """A case that only one side measured."""

    params: Params
    variant: str
    only_in: Literal["a", "b"]
    reason: str | None  # If the other side tried this case, this is why it has no time.
    fails: bool


class Difference(msgspec.Struct):
    """A fact of the environment that differs between the sides."""

    key: str
    a: Value
    b: Value


class Side(msgspec.Struct):
    """Where one side came from."""

    path: str
    kind: str


class Gate(msgspec.Struct, frozen=True):
    """What fails a comparison. The limits are percentages of A."""

    fail_above: float | None = None
    fail_memory_above: float | None = None
    strict: bool = False  # A row that is not conclusive fails too.

    @property
    def is_on(self) -> bool:
        """Whether anything can fail."""
        return self != Gate()


class Comparison(msgspec.Struct, kw_only=True):
    """The JSON document of `fuseprof compare`."""

    format_version: int = FORMAT_VERSION
    a: Side
    b: Side
    geomean_ratio: float
    fail_above: float | None
    failed: bool
    rows: list[Pair]
    unmatched: list[Unmatched]
    environment_differences: list[Difference]
    notes: list[str]
    warnings: list[str] = []  # These say what the verdicts assume or lack.
    fail_memory_above: float | None = None
    strict: bool = False

    @property
    def is_gated(self) -> bool:
        """Whether a gate was asked for."""
        return Gate(self.fail_above, self.fail_memory_above, self.strict).is_on
