"""Progress while measuring: a live bar on a terminal, and a line per case in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from rich.console import Console
from rich.text import Text

from profiler.units import printable, rough_time

_CASES_FOR_AN_ESTIMATE = 2
_LOG_INTERVAL_S = 15  # While one long job goes on, a log gets a line this often.


@contextmanager
def status_line(console: Console) -> Iterator[Callable[[str], None]]:
    """Yields a callback that says what a long job is doing. A short job leaves no line behind."""
    from rich.live import Live

    logged_at = monotonic()
    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def show(text: str) -> None:
        nonlocal logged_at
        if console.is_terminal:
            live.update(Text(printable(text), no_wrap=True, overflow="ellipsis"), refresh=True)
        elif monotonic() - logged_at > _LOG_INTERVAL_S:
            logged_at = monotonic()
            console.print(Text(printable(text)), soft_wrap=True)

    with live if console.is_terminal else nullcontext():
        yield show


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
    logged: dict[str, float] = {}  # This maps each case to when its last line was printed.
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
        if console.is_terminal:
            return
        if case not in logged:
            logged[case] = monotonic()
            console.print(Text(line), soft_wrap=True)
        elif stage.startswith("tuning") and monotonic() - logged[case] > _LOG_INTERVAL_S:
            logged[case] = monotonic()
            console.print(Text(f"{line}: {printable(stage)}"), soft_wrap=True)

    if console.is_terminal:
        bar.start()
    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
