"""Where a step's time goes, as a table and a few sentences."""

from collections.abc import Sequence

from profiler import units
from profiler.explain.steps.breakdown import IDLE, StepBreakdown, idle_us, mean_parts
from profiler.explain.steps.loop import is_warm_up
from profiler.views.blocks import Block, Column, Line, Table

_MUCH_SLOWER = 1.25  # The page says so if the timed steps exceed the recorded ones by this factor.
_MIN_SHARE = 0.01  # Smaller parts share one row.


def breakdown_blocks(steps: Sequence[StepBreakdown], unprofiled_us: float | None) -> list[Block]:
    """Returns the mean step's parts. `unprofiled_us` is that step with no profiler, if known."""
    parts = mean_parts(steps)
    if not (total_us := sum(parts.values())):
        return []
    rows = {name: time_us for name, time_us in parts.items() if time_us >= _MIN_SHARE * total_us}
    rows = dict(sorted(rows.items(), key=lambda row: row[0].startswith(IDLE)))
    if len(parts) > len(rows):
        rows["the rest"] = total_us - sum(rows.values())
    shares = [time_us / total_us for time_us in rows.values()]
    warm_up = is_warm_up([step.total_us for step in steps])
    what = f"The mean of {units.plural(len(steps) - warm_up, 'recorded step')}"
    if steps[0].step is None:
        what = "The whole trace, which has no steps"
    table = Table(
        [
            Column("part", [*rows], "word"),
            Column("time", [*map(units.duration, rows.values())]),
            Column("share", [*map(units.percent, shares)]),
            Column("", [*map(units.bar, shares)], "bar", spare=1),
        ],
        f"{what}: {units.duration(total_us)}",
    )
    notes = ["The first step is a warm-up, and is left out."] if warm_up else []
    if idle := idle_us(parts):
        notes.append("An idle row says what the host did while the GPU had no work.")
    if unprofiled_us:
        notes.append(_profilers_share(total_us, idle, unprofiled_us))
    elif idle:
        notes.append("The profiler slows the host, so some of that is its own.")
    return [table, Line(" ".join(notes))] if notes else [table]


def _profilers_share(total_us: float, idle: float, unprofiled_us: float) -> str:
    added_us = total_us - unprofiled_us
    plain = f"With no profiler, the mean step takes {units.duration(unprofiled_us)}"
    if unprofiled_us > _MUCH_SLOWER * total_us:
        return f"{plain}. The recorded steps were faster, so they show only part of that time."
    if added_us <= 0:
        return f"{plain}, so the profiler adds nothing that shows."
    if not idle:
        return f"{plain}, so the profiler adds about {units.duration(added_us)}."
    return (
        f"{plain}, so about {units.duration(min(added_us, idle))} of the "
        f"{units.duration(idle)} of idle time is the profiler's own."
    )
