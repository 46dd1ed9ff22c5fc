"""The tries of a search, and the time that it has left."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf

import torch

from profiler import units
from profiler.errors import summarise
from profiler.runs.tuning import Try
from profiler.tuning.checks.comparison import WrongResult
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.search.clock import MAKE_CLOCK
from profiler.workload.building import is_out_of_memory

# Its arguments are what the search is doing, the time limit in seconds, and the latest try.
OnStep = Callable[[str, float | None, list[Try]], None]

# A search may go this far beyond its budget to finish what it has begun.
OVERRUN = 1.35
TRY_LIMIT_S = 20  # One try may take this long, beside its calls.
COMPILE_LIMIT_S = 900
_NEGLIGIBLE_S = 0.1
_BASE_S, _PER_LAYER_S, _MAX_DEFAULT_S = 18, 2, 120


def default_budget_s(layers: int, training: bool) -> float:
    """Returns the time for so many distinct layers, beside that for whole calls."""
    return min(_BASE_S + _PER_LAYER_S * layers * (1.5 if training else 1), _MAX_DEFAULT_S)


class OutOfTime(Exception):
    """The next step would not end within the budget. The message says which step that is."""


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
        self.clock = MAKE_CLOCK.get()()
        self._tries = {each.key: each for each in earlier_tries}
        self._on_step, self._start = on_step, self.clock.now() - elapsed_s
        self._example: str | None = None
        self.budget_s, self.untried, self.compiles_for_free = inf, 0, False

    @property
    def elapsed_s(self) -> float:
        """The time since the search for this example began."""
        return self.clock.now() - self._start

    @property
    def tries(self) -> list[Try]:
        """The tries for this example."""
        return [each for each in self._tries.values() if each.example == self._example]

    def next_example(self, inputs: str) -> None:
        """Starts the clock and the list of tries afresh, for a further example."""
        self._example, self._start, self.untried = inputs, self.clock.now(), 0

    def announce(self, step: str, time_limit_s: float | None = None) -> None:
        """Tells the caller what the search is about to do."""
        clock = f"{self.elapsed_s:.0f} s"
        if self.budget_s < inf:
            clock = f"{self.elapsed_s:.0f} of {self.budget_s:.0f} s"
        self._on_step(f"{clock}, {step}", time_limit_s, [*self._tries.values()][-1:])

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Adds the block's time to the budget, if that is meant to leave compiling out."""
        start_s = self.elapsed_s
        try:
            yield
        finally:
            self.budget_s += (self.elapsed_s - start_s) * self.compiles_for_free

    def has_time(self, seconds: float, share: float = OVERRUN) -> bool:
        """Returns whether a step this long would end within this share of the budget."""
        return self.elapsed_s + seconds <= share * self.budget_s

    def require_time(self, seconds: float, step: str) -> None:
        """Raises `OutOfTime` unless a step this long can still be finished."""
        if seconds > _NEGLIGIBLE_S and not self.has_time(seconds):
            raise OutOfTime(
                f"the budget of {self.budget_s:.3g} s had no room for {step}, which takes about "
                f"{units.duration(1e6 * seconds)}"
            )

    def run_try(
        self,
        layer: str | None,
        rewrites: list[str],
        measure: Callable[[Try], None],
        time_limit_s: float,
        fits: bool,
    ) -> Try | None:
        """Calls `measure` to fill in a new try. Returns None if it `fits` the budget no more.

        A try that ran and is right has the outcome "slower" until it is known to have won.
        """
        record = Try(layer=layer, rewrites=rewrites, example=self._example)
        if record.key in self._tries:
            return self._tries[record.key]
        if not fits:
            self.untried += 1
            return None
        self._tries[record.key] = record
        step = f"{', '.join(rewrites) or 'as written'} on {layer or 'the whole call'}"
        self.announce(step, time_limit_s)
        try:
            measure(record)
            record.outcome = "slower"
        except WrongResult as wrong:
            record.outcome, record.reason = "wrong", str(wrong)
        except (OutOfTime, Unusable) as error:
            record.reason = str(error)
        except torch.AcceleratorError:  # Nothing more can run in this process.
            raise
        except Exception as error:
            record.reason = "out of memory" if is_out_of_memory(error) else summarise(error)
        self.announce("choosing the next try")
        return record
