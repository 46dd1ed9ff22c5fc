"""Lets several searches share one card. They compile side by side, and take turns to time."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any

from profiler.tuning import example_search, final_race, plan_search, search_log
from profiler.tuning.layer_search import LayerSearch
from profiler.tuning.training import pass_search, step_race, step_search
from profiler.tuning.training.step_check import StepCheck

_waited_s, _depth = 0.0, 0


def own_clock() -> float:
    """Returns a time that stands still while this process waits for its turn."""
    return monotonic() - _waited_s


def _move_threads(cores: list[int]) -> None:
    """Autograd and cuDNN's autotuner work on threads of their own, which must move too."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def count_as_busy(lock_file: Path) -> Callable[[], None]:
    """Marks this process as busy, and returns a function that waits until no other one is.

    That function holds the lock, so keep it for as long as the machine must stay quiet.
    """
    lock = lock_file.open("w")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return partial(fcntl.flock, lock, fcntl.LOCK_EX)


def take_turns(lock_file: Path) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes each step that times something wait for the card, off the search's clock.

    Two cores are kept for the process whose turn it is, since compiling would fill them all.
    Returns a decorator that makes any other function take its turn.
    """
    lock, cores = lock_file.open("w"), sorted(os.sched_getaffinity(os.getppid()))
    own_cores, shared_cores = cores[:2], cores[2:] or cores
    _move_threads(shared_cores)

    def exclusive(fn: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fn)
        def call(*args: Any, **keywords: Any) -> Any:
            global _waited_s, _depth
            start = monotonic()
            fcntl.flock(lock, fcntl.LOCK_EX)
            _waited_s, _depth = _waited_s + monotonic() - start, _depth + 1
            _move_threads(own_cores)
            try:
                return fn(*args, **keywords)
            finally:
                if not (_depth := _depth - 1):
                    _move_threads(shared_cores)
                    fcntl.flock(lock, fcntl.LOCK_UN)

        return call

    autotuner = import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    for owner, name in [
        (autotuner, "benchmark_all_configs"),
        (LayerSearch, "_check_and_time"),
        (example_search, "quick_seconds"),
        (plan_search, "quick_seconds"),
        (plan_search, "apply_call_rewrites"),
        (example_search, "propose_for_compiler"),
        (final_race, "race"),
        (StepCheck, "_sample"),
        (pass_search, "layer_seconds"),
        (step_search, "quick_seconds"),
        (step_race, "quick_seconds"),
        (step_race, "race"),
    ]:
        setattr(owner, name, exclusive(getattr(owner, name)))
    search_log.monotonic = own_clock
    return exclusive
