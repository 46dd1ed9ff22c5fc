"""Where a job's cases run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """The options that may change when a run is resumed, unlike those of the job."""

    gpus: Sequence[int] = ()
    ray: str | None = None
    timeout_s: float = 600
