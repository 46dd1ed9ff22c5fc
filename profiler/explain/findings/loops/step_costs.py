"""The account of a mean step, to which each cause is charged."""

from collections.abc import Sequence

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding
from profiler.explain.steps.breakdown import idle_us, mean_parts
from profiler.explain.steps.intervals import Timed
from profiler.trace.events import LiveFacts

_MIN_SHARE = 0.1  # A cause that costs less of the step is not a finding.


class StepCosts:
    """Knows the step's time, with no profiler if possible, and how much of it could be saved."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.loop = evidence, evidence.loop
        self.live = evidence.trace.live or LiveFacts()
        self.parts = mean_parts(evidence.breakdown)
        traced_us = sum(self.parts.values())
        self.step_us = self.live.mean_step_us or traced_us
        # On a CPU, nothing runs beside the host, so any of the step could be saved.
        self.busy_us = traced_us - idle_us(self.parts) if self.loop.events else 0
        self.unexplained_us = max(self.step_us - self.busy_us, 0)
        self.charged_us = 0.0
        self.explained: list[Timed] = []  # A wait inside any of these is no cause of its own.
        self.kernels_are_trials = False  # The trace is full of kernels that an autotuner tried.

    def keep_to_the_recorded_steps(self) -> None:
        """Leaves out time that the recorded steps do not have, since its cause is unknown.

        The timed steps can be much the slower, as when another process used the card meanwhile.
        """
        excess_us = self.step_us - self.charged_us - sum(self.parts.values())
        if excess_us > 0:
            self.step_us -= excess_us
            self.unexplained_us = max(self.unexplained_us - excess_us, 0)

    def per_step_us(self, nanoseconds: float) -> float:
        """Converts a total over the steady steps to microseconds of one."""
        return nanoseconds / 1e3 / len(self.loop.steady)

    def charge(
        self, host_us: float, device_us: float = 0, least: float = _MIN_SHARE
    ) -> float | None:
        """Returns what removing this host and GPU work would save, if that is worth telling."""
        cost_us = min(host_us, self.unexplained_us + device_us)
        if not cost_us > least * self.step_us:
            return None
        self.unexplained_us += device_us - cost_us
        self.charged_us += cost_us
        return cost_us

    def finding(
        self, code: str, message: str, cost_us: float | None, advice: str, events: Sequence[Timed]
    ) -> Finding:
        """Returns a finding that names the user's line, where the trace has it."""
        where = self.loop.users_line(events)
        if where:
            message = f"{message.removesuffix('.')}, at {where}."
        return Finding(code, message, cost_us, advice, per_step=self.loop.has_steps, where=where)

    def share(self, cost_us: float) -> str:
        """Describes a time in words such as "47% of the step"."""
        whole = "step" if self.loop.has_steps else "trace"
        return f"{min(cost_us / self.step_us, 1):.0%} of the {whole}"
