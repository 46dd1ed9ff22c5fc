"""A scenario that is ready to be planned and built, whatever its source."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from profiler.workload.parameters import Parameter
from profiler.workload.scenario import Scenario


@dataclass(frozen=True)
class LoadedScenario:
    """A scenario with its checked parameters and the file that it came from."""

    scenario: Scenario
    parameters: dict[str, Parameter]
    path: Path | None
    summary: str = ""
    # A user's layer or model was not written to be measured, so it may need tracing, and a
    # failure is more likely to come from an input that does not fit.
    is_user_model: bool = False
    notes: list[str] = field(default_factory=list)
    # A user's model has a batch size, and a function that gives its scenario at another.
    batch: int | None = None
    at_batch: Callable[[int], Scenario] | None = None
