"""The record of a finding, and what the checks share."""

from math import inf

import msgspec

from profiler.explain.evidence import Evidence

_WORTH_TELLING = 0.05
_NOT_URGENT = ("workspace_peak", "reserved_memory")


class Finding(msgspec.Struct, frozen=True):
    """A cause of lost time or memory, with its evidence, its cost and what to try."""

    code: str
    message: str
    cost_us: float | None  # This is the time at stake. A fix saves at most this much.
    advice: str
    per_step: bool = False  # The cost is that of one step, and not of a whole trace or call.
    where: str | None = None  # This is the place in the user's code.
    size_bytes: int | None = None  # A finding about memory has this in place of a time.

    @property
    def rank_us(self) -> float:
        """The sort key. A finding with no time comes first, or last if it only saves memory."""
        if self.cost_us is not None:
            return self.cost_us
        return 0 if self.code in _NOT_URGENT else inf


def matters(evidence: Evidence, cost_us: float, least: float = _WORTH_TELLING) -> bool:
    """Returns whether a cost is a large enough share of the total to be worth reporting."""
    return cost_us > 0 and cost_us >= least * _total_us(evidence)


def true_cost_us(evidence: Evidence, cost_us: float | None, true_us: float | None) -> float | None:
    """Scales a cost down by as much as the time with no profiler is below the traced time."""
    if not (cost_us and true_us):
        return cost_us
    # oneDNN's own log, which some costs come from, is of other calls than the trace.
    return cost_us * min(true_us / max(_total_us(evidence), cost_us), 1)


def share(evidence: Evidence, cost_us: float) -> str:
    """Describes a cost in words such as "47% of GPU time"."""
    clock = "GPU" if evidence.trace.uses_device else "CPU"
    return f"{cost_us / _total_us(evidence):.0%} of {clock} time"


def _total_us(evidence: Evidence) -> float:
    if evidence.trace.uses_device:
        return evidence.device_time_us
    ops = set(evidence.trace.ops)  # A module's share of a trace lacks the ops around its own.
    return evidence.micros(sum(op.end - op.start for op in ops if op.parent not in ops))
