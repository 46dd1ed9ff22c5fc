"""A profiler for convolutions and fused operators in PyTorch. These names are its public API."""

from profiler.version import __version__
from profiler.workload.scenario import Scenario, Skip, Variant, Workload

__all__ = ["Scenario", "Skip", "Variant", "Workload", "__version__"]
