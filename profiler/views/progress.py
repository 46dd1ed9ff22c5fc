"""Progress while measuring: a live bar on a terminal, and a line per case in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.text import Text

from profiler.views.units import printable, rough_time

_CASES_FOR_AN_ESTIMATE = 2


@contextmanager
def progress(console: Console) -> Iterator[Callable[[int, int, str, str], None]]:
    """Yields a callback that redraws.

    There is no spinner, which would take CPU time from the case.
    """
    from rich.progress import BarColumn, Progress, TextColumn  # This is slow to import.

    bar = Progress(
        BarColumn(16),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("loading torch and the scenario", total=1)
    logged: set[str] = set()
    reached: dict[int, float] = {}  # This maps each count of finished cases to when it was reached.

    def update(done: int, total: int, case: str, stage: str) -> None:
        if done < max(reached, default=0):  # Another round of processes has begun.
            reached.clear()
        reached.setdefault(done, monotonic())
        first, estimate = min(reached), ""
        if done - first >= _CASES_FOR_AN_ESTIMATE:
            each = (reached[done] - reached[first]) / (done - first)
            estimate = f", about {rough_time(each * (total - done))} left"
        line = printable(f"[{done + 1}/{total}{estimate}] {case}")
        bar.update(task, completed=done, total=total, description=f"{line}: {stage}", refresh=True)
        if not console.is_terminal and case not in logged:
            logged.add(case)
            console.print(Text(line), soft_wrap=True)

    if console.is_terminal:
        bar.start()
    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
