"""Finding the cycle of a costly step among noisy times."""

import random

from hypothesis import given
from hypothesis import strategies as st

from profiler.jobs.loops.costly_steps import Cycle, find_cycle, is_beyond_chance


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


def test_a_busy_hosts_pauses_make_cycles_but_none_that_is_beyond_chance():
    found = []
    for seed in range(300):
        draw = random.Random(seed)
        steps = {n: s / 2000 for n, s in noisy_steps(seed, 100).items()}
        steps |= {n: draw.uniform(0.003, 0.03) for n in draw.sample([*steps], 2 + seed % 25)}
        if cycle := find_cycle(steps, {}):
            found.append(is_beyond_chance(cycle, steps))
    assert (len(found) > 50, any(found)) == (True, False)


def test_a_costly_step_that_is_as_short_as_a_pause_has_to_come_round_more_often():
    def steps(count, costly_s):
        return {n: 0.001 * s if n % 25 else costly_s for n, s in noisy_steps(0, count).items()}

    assert is_beyond_chance(Cycle(25, 0), steps(60, 0.5))
    assert not is_beyond_chance(Cycle(25, 0), steps(60, 0.02))
    assert is_beyond_chance(Cycle(25, 0), steps(150, 0.02))
