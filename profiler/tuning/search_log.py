"""The tries of a search, and the time that it has left."""

from collections.abc import Callable, Sequence
from time import monotonic

import torch

from profiler.errors import summarise
from profiler.runs.tuning import Try
from profiler.workload.building import is_out_of_memory

# Its arguments are what the search is doing, the time limit in seconds, and the latest try.
OnStep = Callable[[str, float | None, list[Try]], None]


class WrongResult(Exception):
    """A candidate does not compute what the original does."""


class SearchLog:
    """Runs each try once, and announces it beforehand in case it never returns.

    If a candidate killed an earlier worker, `earlier_tries` and `elapsed_s` continue its search.
    """

    def __init__(
        self,
        on_step: OnStep = lambda step, time_limit_s, latest: None,
        earlier_tries: Sequence[Try] = (),
        elapsed_s: float = 0,
    ) -> None:
        self.tries = {each.key: each for each in earlier_tries}
        self.budget_s, self.untried = 0.0, 0
        self._on_step, self._start = on_step, monotonic() - elapsed_s

    @property
    def elapsed_s(self) -> float:
        """The time since the search began."""
        return monotonic() - self._start

    def announce(self, step: str, time_limit_s: float | None = None) -> None:
        """Tells the caller what the search is about to do."""
        self._on_step(step, time_limit_s, [*self.tries.values()][-1:])

    def run_try(
        self,
        layer: str | None,
        rewrites: list[str],
        measure: Callable[[Try], None],
        time_limit_s: float,
        budget_share: float,
    ) -> Try | None:
        """Calls `measure` to fill in a new try. Returns None once `budget_share` has been spent.

        A try that ran and is right has the outcome "slower" until it is known to have won.
        """
        record = Try(layer=layer, rewrites=rewrites)
        if record.key in self.tries:
            return self.tries[record.key]
        if self.elapsed_s > budget_share * self.budget_s:
            self.untried += 1
            return None
        self.tries[record.key] = record
        step = f"{', '.join(rewrites) or 'as written'} on {layer or 'the whole call'}"
        self.announce(step, time_limit_s)
        try:
            measure(record)
            record.outcome = "slower"
        except WrongResult as wrong:
            record.outcome, record.reason = "wrong", str(wrong)
        except torch.AcceleratorError:  # Nothing more can run in this process.
            raise
        except Exception as error:
            record.reason = "out of memory" if is_out_of_memory(error) else summarise(error)
        self.announce("choosing the next try")
        return record
