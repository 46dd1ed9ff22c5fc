"""A profiler for convolutions and fused operators in PyTorch. These names are its public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from profiler.errors import InputError
from profiler.version import __version__
from profiler.workload.scenario import Scenario, Skip, Variant, Workload

_ON_FIRST_USE = {  # These are imported on first use, so that a command loads only what it needs.
    "profile": "profiling",
    "record": "recording",
    "step": "stepping",
    **dict.fromkeys(["apply", "tune", "Tuned", "with_plan"], "tuning"),
    **dict.fromkeys(["compare", "load_run", "read_trace"], "reading"),
    **dict.fromkeys(["CompareResult", "RunResult", "TraceResult"], "results"),
}

if TYPE_CHECKING:
    from profiler.api.profiling import profile
    from profiler.api.reading import compare, load_run, read_trace
    from profiler.api.recording import record
    from profiler.api.results import CompareResult, RunResult, TraceResult
    from profiler.api.stepping import step
    from profiler.api.tuning import Tuned, apply, tune, with_plan
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'profiler' has no attribute {name!r}")
        return getattr(import_module(f"profiler.api.{_ON_FIRST_USE[name]}"), name)


__all__ = [
    "CompareResult",
    "InputError",
    "RunResult",
    "Scenario",
    "Skip",
    "TraceResult",
    "Tuned",
    "Variant",
    "Workload",
    "__version__",
    "apply",
    "compare",
    "load_run",
    "profile",
    "read_trace",
    "record",
    "step",
    "tune",
    "with_plan",
]


def __dir__() -> list[str]:
    return __all__
