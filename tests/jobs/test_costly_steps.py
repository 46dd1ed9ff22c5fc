"""Finding the cycle of a costly step among noisy times."""

import random

from hypothesis import given
from hypothesis import strategies as st

from profiler.jobs.loops.costly_steps import Cycle, find_cycle


def noisy_steps(seed, count):
    draw = random.Random(seed)
    return {number: draw.uniform(0.9, 1.3) for number in range(1, count + 1)}


@given(st.integers(0, 99), st.integers(3, 50), st.integers(0, 49), st.floats(10, 100))
def test_a_cycle_is_found_beside_a_stray_pause(seed, period, first, seconds):
    cycle, steps = Cycle(period, first % period), noisy_steps(seed, 3 * period + 2)
    steps |= {number: seconds * steps[number] for number in steps if cycle.holds(number)}
    steps[cycle.next_from(1) + 1] = seconds / 4
    assert find_cycle(steps, {}) == cycle


@given(st.integers(0, 99))
def test_noise_and_pauses_that_do_not_come_round_are_no_cycle(seed):
    steps = noisy_steps(seed, 200)
    assert find_cycle(steps, {}) is None
    assert find_cycle(steps | {40: 30, 63: 30, 101: 30}, {}) is None


def test_costly_steps_need_not_be_alike():
    steps = noisy_steps(0, 80) | {25: 2000, 50: 30, 75: 200}
    assert find_cycle(steps, {}) == Cycle(25, 0)
