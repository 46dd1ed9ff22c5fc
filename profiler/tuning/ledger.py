"""The tries so far and the time left. Each try is announced first, in case it never returns."""

from collections.abc import Callable, Sequence
from time import monotonic

import torch

from profiler.errors import summarise
from profiler.measure.messages import Stage
from profiler.runs.tuning import Try
from profiler.workload.building import is_out_of_memory


class Wrong(Exception):
    """A candidate does not compute what the original does."""


class Ledger:
    def __init__(
        self, announce: Callable[[Stage], None], known: Sequence[Try] = (), spent: float = 0
    ) -> None:
        """`known` and `spent` are from the workers that a candidate has killed."""
        self.tries = {each.key: each for each in known}
        self.budget, self.untried = 0.0, 0
        self._announce, self._start = announce, monotonic() - spent

    @property
    def spent(self) -> float:
        return monotonic() - self._start

    def announce(self, stage: str, limit: float | None = None) -> None:
        self._announce(Stage(f"tuning: {stage}", limit, [*self.tries.values()][-1:]))

    def attempt(
        self,
        layer: str | None,
        rewrites: list[str],
        measure: Callable[[Try], None],
        limit: float,
        until: float,
    ) -> Try | None:
        """None if the share `until` of the budget has gone. `measure` fills in the figures."""
        record = Try(layer=layer, rewrites=rewrites)
        if record.key in self.tries:
            return self.tries[record.key]
        if self.spent > until * self.budget:
            self.untried += 1
            return None
        self.tries[record.key] = record
        self.announce(
            f"{', '.join(rewrites) or 'as written'} on {layer or 'the whole call'}", limit
        )
        try:
            measure(record)
            record.outcome = "slower"
        except Wrong as wrong:
            record.outcome, record.reason = "wrong", str(wrong)
        except torch.AcceleratorError:  # nothing more can run in this process
            raise
        except Exception as error:
            record.reason = "out of memory" if is_out_of_memory(error) else summarise(error)
        self.announce("choosing the next try")
        return record
