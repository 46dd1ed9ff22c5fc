"""Where cases run. Unlike the job, it may change when a run is resumed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    gpus: Sequence[int] = ()
    ray: str | None = None
    timeout: float = 600
