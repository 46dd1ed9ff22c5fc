"""Lets the ranks of a job pause together for rank 0's search, and end up with one plan.

They wait in the job's key-value store, and only once none has a collective under way. So however
long the search takes, no collective times out.
"""

import time
from collections.abc import Callable

from profiler.jobs.loops.ranks import Ranks

_POLL_S = 0.05
_YES, _NO = b"yes", b"no"


class Agreement:
    """A process that is by itself leads, and agrees with itself at once."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._own = ranks, dict[str, bytes]()
        self.has_others = ranks.has_store
        self.leads = not self.has_others or ranks.rank == 0

    @property
    def is_whole(self) -> bool:
        """Whether the other ranks can still be reached."""
        return self._ranks.has_store

    def settle(self, topic: str, value: bytes) -> bytes:
        """Offers a value, which must not be empty, and returns the first that any rank offered."""
        return self._ranks.settle(topic, value) or self._own.setdefault(topic, value)

    def settled(self, topic: str) -> bytes | None:
        """Returns the value, if one has been offered."""
        return self._ranks.settled(topic) or self._own.get(topic)

    def wait_for(self, topic: str, patience_s: float, otherwise: bytes) -> bytes:
        """Returns the value once there is one. If none comes in time, it offers `otherwise`."""
        self._wait(lambda: bool(self.settled(topic)), patience_s)
        return self.settle(topic, otherwise)

    def meet(self, topic: str, patience_s: float) -> bool:
        """Waits for every rank. All get the same answer: whether they all came in time."""
        if not self.has_others:
            return True
        self._ranks.arrive(topic, 1)
        self._wait(lambda: self._ranks.arrive(topic, 0) or bool(self.settled(topic)), patience_s)
        return self.settle(topic, _YES if self._ranks.arrive(topic, 0) else _NO) == _YES

    def call_off(self, topic: str) -> None:
        """Tells the others not to wait for this rank at a meeting."""
        self.settle(topic, _NO)

    def _wait(self, is_over: Callable[[], bool], patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while self.is_whole and not is_over() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
