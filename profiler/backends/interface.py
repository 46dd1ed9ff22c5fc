"""What a backend provides. The measuring code knows backends only through these classes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.runs.tuning import Tuning
from profiler.workload.passes import Call
from profiler.workload.scenario import Skip, Workload


@dataclass(frozen=True)
class Target:
    """Where and how a workload is to be prepared."""

    device: torch.device
    may_trace: bool = False  # A backend may fall back on recording the ops of one call.


@dataclass(frozen=True)
class Prepared:
    """A workload that is ready to be timed. Only `call` is required."""

    call: Call
    _: KW_ONLY
    # The function that `call` passes the inputs to, if it also accepts inputs of other shapes.
    shape_generic_fn: Callable[..., Any] | None = None
    # The copy of the workload's module that runs, if the backend made one.
    module_copy: Any = None
    # Anything that the user should know about how the workload was prepared.
    notes: list[str] = field(default_factory=list)
    # If its outputs have other dtypes than eager's, it is skipped for this reason.
    why_other_dtypes: str | None = None

    # This context is entered while the call is traced, to mark which module each op belongs to.
    mark_modules: Callable[[], AbstractContextManager[object]] = nullcontext
    # This is torch.profiler's option of the same name.
    with_modules: bool = False
    # After warm-up, this returns the graph that ran: what it fused, and whose each op is.
    read_graph: Callable[[], ExecutedGraph | None] = lambda: None
    # If `call` replays a CUDA graph, this launches the same kernels from their ops.
    without_cuda_graph: Call | None = None

    # The rest is set only for a tuned variant.
    tuning: Tuning | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # These go into the run folder.
    # The search has checked this very program, which replaces the usual check of the outputs.
    is_checked: bool = False
    # It keeps this much between calls, beyond the original weights. None means that it is unknown.
    extra_memory_bytes: int | None = 0
    prepare_time_s: float | None = None  # This replaces the measured time, which has the search.


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One way to execute a workload."""

    name: str
    prepare_fn: Callable[[Workload, Target], Prepared]
    order: int = 100  # Variants with lower numbers run first.
    default: bool = True  # It runs when the user names no variants.
    needs_cuda: bool = False
    can_time_backward_alone: bool = False
    slow_to_recompile: bool = False  # A new batch size is timed only under --recompile.
    # If preparing fails, the workload is at fault, but the process can run no further case.
    failure_needs_restart: bool = False

    def prepare(self, workload: Workload, target: Target) -> Prepared:
        """Makes the workload ready to be called. Raises `Skip` if this backend cannot run it."""
        if workload.pass_ == "backward" and not self.can_time_backward_alone:
            raise Skip("the backward pass alone is timed only eagerly; use pass=forward_backward")
        return self.prepare_fn(workload, target)
