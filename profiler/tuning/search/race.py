"""Races the best plans against the original, in turns, until it can tell."""

from collections.abc import Sequence
from math import ceil, floor, sqrt
from statistics import median
from typing import NamedTuple

import torch

from profiler.tuning.search.log import SearchLog
from profiler.tuning.search.timing import LONG_CALL_S, MIN_GAIN
from profiler.workload.passes import Call

_BLOCK_S, _MAX_RACE_S = 0.02, 10
_TURNS, _TURNS_OF_LONG_CALLS = 11, 5
_CLEAR_GAIN = 2  # No drift of a machine's speed explains this much, so one turn is enough.
_NOISE_OF_ONE_TURN = 0.1


class Side(NamedTuple):
    """A warm call, the rewrites that it uses, and an earlier timing of it."""

    call: Call
    name: Sequence[str]
    known_s: float
    penalty: float = 1  # It must be this much faster than one with none.


class Outcome(NamedTuple):
    """Each side's median, and how the best compares with the original."""

    medians_s: list[float]
    best: int
    won: bool
    noise: float  # The gain is within this share of its true value, 19 times in 20.


def race(sides: Sequence[Side], device: torch.device, log: SearchLog) -> Outcome:
    """Times calls in turns, so that a drifting clock or a busy neighbour slows all alike.

    The first is the original. While the best may or may not gain `MIN_GAIN`, the race goes on.
    """
    counts = [ceil(_BLOCK_S / side.known_s) for side in sides]
    known_s = [side.known_s for side in sides]
    turn_s = sum(count * seconds for count, seconds in zip(counts, known_s, strict=True))
    least = _TURNS
    if sum(known_s) > LONG_CALL_S:
        least = 1 if known_s[0] > max(1, _CLEAR_GAIN * min(known_s)) else _TURNS_OF_LONG_CALLS
    times: list[list[float]] = [[] for _ in sides]
    with log.clock.turn():
        end_s = log.elapsed_s + _MAX_RACE_S
        while True:
            turn = len(times[0])
            if turn < least and turn_s > LONG_CALL_S and not log.has_time(turn_s):
                break
            if turn >= least:
                in_time = log.has_time(turn_s, share=1) and log.elapsed_s < end_s
                _, low, high = _gain_bounds(sides, times)
                if not (in_time and low <= MIN_GAIN <= high):
                    break
            for at in sorted(range(len(sides)), reverse=bool(turn % 2)):
                times[at].append(
                    log.clock.seconds(sides[at].call, counts[at], device, sides[at].name)
                )
    if len(times[0]) < 3:  # The earlier timings stand in for missing turns.
        times = [[*each, seconds] for each, seconds in zip(times, known_s, strict=True)]
    best, low, high = _gain_bounds(sides, times)
    medians_s = [*map(median, times)]
    gain = medians_s[0] / medians_s[best]
    return Outcome(medians_s, best, gain > MIN_GAIN and low > 1, (high - low) / gain / 2)


def _gain_bounds(sides: Sequence[Side], times: list[list[float]]) -> tuple[int, float, float]:
    """Returns the best side, and a 95% interval for the median of its gains in each turn."""
    best = min(range(1, len(sides)), key=lambda at: median(times[at]) * sides[at].penalty)
    gains = sorted(theirs / ours for theirs, ours in zip(times[0], times[best], strict=True))
    if len(gains) == 1:
        return best, gains[0] * (1 - _NOISE_OF_ONE_TURN), gains[0] * (1 + _NOISE_OF_ONE_TURN)
    outliers = max(floor(len(gains) / 2 - sqrt(len(gains))) - 1, 0)
    return best, gains[outliers], gains[-1 - outliers]
