"""The interface that a scenario file uses. It says what to run, never how to measure it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

    Build = Callable[[Any, torch.device], "Workload"]

Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Skip(Exception):
    """Raise it from `build` to list a case as skipped. Its message is the reason."""


@dataclass(frozen=True)
class Workload:
    """An eager module or function, and the arguments of one call."""

    fn: Callable[..., Any]
    inputs: Sequence[Any]
    _: KW_ONLY
    pass_: Literal["forward", "backward", "forward_backward"] | None = None
    """Which part of a training step to time, with autograd on. None is inference."""
    autocast: torch.dtype | None = None
    """The forward pass runs under autocast to this type."""
    must_run: Sequence[str] = ()
    """The case fails unless each is part of the name of a kernel, or on a CPU of an op."""
    workspace_bytes: int | None = None
    """Scratch memory to report, where the scenario knows it."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A way to execute a scenario's workload."""

    run_as: str = "eager"
    """The name of the built-in variant whose way of executing it shares, such as "script"."""
    build: Build | None = None
    """Builds the same computation in another way. By default, it is the scenario's `build`."""
    needs_cuda: bool = False
    on_cpu: bool = False
    """It runs on the CPU even in a run on a GPU."""
    default: bool = True
    """Whether it runs when `--variants` is not given."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values of parameters for which it exists."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A scenario file sets the name `scenario` to one of these."""

    params: type
    """A dataclass whose fields all have defaults. It may raise ValueError for bad values."""
    build: Build
    """Makes the workload from an instance of `params` and the device. It is seeded for you."""
    grid: Grid = field(default_factory=dict)
    """The values that `--sweep` multiplies out. A list of such mappings is their union."""
    default_grid: Grid = field(default_factory=dict)
    """The values to multiply out without `--sweep`, if one set of parameters is not enough."""
    cpu_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Replaces defaults that are too large for a CPU."""
    variants: Mapping[str, Variant] = field(default_factory=dict)
    """Added to the built-in variants."""
    default_variants: Sequence[str] = ()
    """The variants to run by default. Those that the device cannot run are listed as skipped."""
    sweep_variants: Sequence[str] = ()
    """The default variants under `--sweep`, where they differ."""
    baseline: str = "eager"
    """The variant that the others' speed is compared with."""
    check_in_float64: bool = False
    """Check outputs against the eager workload in float64, and not in its own types."""
