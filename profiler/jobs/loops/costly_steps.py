"""Finds a costly step that comes round, such as a generator's update or an evaluation."""

from collections.abc import Collection, Mapping
from statistics import median
from typing import NamedTuple

_MIN_FACTOR = 2  # A costly step takes at least this many times as long as the usual one.
_MIN_SHARE = 0.1  # Its extra time is at least this share of the loop's.
_MIN_PERIOD = 3  # With a shorter period, no step is the usual one.
_TRIED = 6  # This many of the longest steps are tried as the first and the second sighting.
_LONGEST_PAUSE_S = 0.2  # A busy host can hold up any step for this long.
_MAX_CHANCE = 0.001


class Cycle(NamedTuple):
    """The steps whose numbers leave this remainder, when they are divided by the period."""

    period: int
    remainder: int

    def holds(self, number: int) -> bool:
        """Returns whether the step of this number is one of them."""
        return number % self.period == self.remainder

    def next_from(self, number: int) -> int:
        """Returns the first of them that comes no earlier than this step."""
        return number + (self.remainder - number) % self.period


def _costly_sightings(timed: Mapping[int, float]) -> list[int]:
    """Returns the steps that would matter if they came round, the longest first."""
    usual = median(timed.values()) if timed else 0
    longest = sorted(timed, key=lambda number: -timed[number])[:_TRIED]
    return [
        number
        for number in longest
        if timed[number] > _MIN_FACTOR * usual
        and (timed[number] - usual) * len(longest) > _MIN_SHARE * sum(timed.values())
    ]


def is_worth_waiting(timed: Mapping[int, float]) -> bool:
    """Returns whether one step was so costly that it is worth waiting for it to come again."""
    usual, total = median(timed.values() or [0]), sum(timed.values())
    return any(timed[number] - usual > _MIN_SHARE * total for number in _costly_sightings(timed))


def find_cycle(
    timed: Mapping[int, float], others: Mapping[int, float], refuted: Collection[Cycle] = ()
) -> Cycle | None:
    """Returns the cycle of costly steps that holds the most time, if any holds much.

    Both mappings go from a step's number to its seconds. The `others` were warming up or under the
    profiler. They can be too long, so they only serve as a second sighting, or to refute a cycle.
    """
    every = {**others, **timed}
    longest = sorted(every, key=lambda number: -every[number])[:_TRIED]
    cycles = {
        Cycle(period, first % period)
        for first in _costly_sightings(timed)
        for second in longest
        if (period := abs(first - second)) >= _MIN_PERIOD
    }
    shares = {cycle: share_of(cycle, timed, others) for cycle in sorted(cycles - {*refuted})}
    return max(filter(shares.get, shares), key=shares.__getitem__, default=None)


def is_beyond_chance(cycle: Cycle, timed: Mapping[int, float]) -> bool:
    """Returns whether a busy host's pauses are unlikely to have made this cycle.

    Any two pauses make a cycle. So a step that is no longer than a pause has to come round several
    times, and the more often, the more of the other steps are as long.
    """
    own = [seconds for number, seconds in timed.items() if cycle.holds(number)]
    if (shortest := min(own)) - median(timed.values()) > _LONGEST_PAUSE_S:
        return True
    as_long = sum(seconds >= shortest for seconds in timed.values()) / len(timed)
    possible_cycles = len(timed) ** 2 / 2
    return possible_cycles * as_long ** len(own) < _MAX_CHANCE


def share_of(cycle: Cycle, timed: Mapping[int, float], others: Mapping[int, float]) -> float:
    """Returns the share of the time that the cycle's steps add, or 0 unless each is costly."""
    own = [seconds for number, seconds in timed.items() if cycle.holds(number)]
    rest = [seconds for number, seconds in timed.items() if not cycle.holds(number)]
    if not (own and rest):
        return 0
    usual, costly = median(rest), median(own)
    typical_share = (costly - usual) / (costly + (cycle.period - 1) * usual)
    shortest = min(own + [seconds for number, seconds in others.items() if cycle.holds(number)])
    # They need not be alike: the first pays for its own warm-up, and a shared card varies.
    stands_out = shortest > usual * max(_MIN_FACTOR, 1 + cycle.period * _MIN_SHARE / 2)
    if not stands_out or typical_share < _MIN_SHARE:
        return 0
    return (sum(own) - usual * len(own)) / sum(timed.values())
