"""Sums up the steps that were timed with no profiler."""

import os
import re
from collections.abc import Sequence
from statistics import fmean, median

from msgspec.structs import replace

from profiler.jobs.loops.step_clock import Loading, StepTime
from profiler.torch_compat import dynamo_complaints
from profiler.trace.events import LiveFacts

_MAX_REASON = 160


def live_facts(timed: Sequence[StepTime], every: Sequence[StepTime], loading: Loading) -> LiveFacts:
    """`every` holds all the steps after the warm-up, whether they were timed or not."""
    recompile_reason, break_reason, hit_limit = dynamo_complaints()
    workers = loading.workers
    facts = LiveFacts(
        workers=workers,
        pins_memory=loading.pins_memory,
        cores=_cores(),
        recompiles=sum(step.compiled for step in every),
        recompile_reason=_short(recompile_reason),
        hit_recompile_limit=hit_limit,
        graph_break_reason=_short(break_reason),
    )
    if facts.recompiles == 1:  # One late compile is a warm-up too.
        timed = [step for step in timed if not step.compiled]
    if not timed:
        return facts
    plain_s = median([step.seconds for step in every if not step.compiled] or [0])
    return replace(
        facts,
        step_us=1e6 * median(step.seconds for step in timed),
        mean_step_us=1e6 * fmean(step.seconds for step in timed),
        data_wait_us=None if workers is None else 1e6 * fmean(step.data_wait_s for step in timed),
        compiling_us=1e6
        * fmean(max(it.seconds - plain_s, 0) if it.compiled else 0 for it in timed),
    )


def _cores() -> int:
    """Returns this rank's share of the cores that it may run on."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    sharing = max(int(ranks), 1) if ranks.isdecimal() else 1
    return max(min(allowed, machine // sharing), 1)


def _short(reason: str | None) -> str | None:
    """Keeps the first line, without the frame's number and the place in the source."""
    if not reason:
        return None
    line = re.sub(r"^\d+/\d+: |\s+# .*", "", reason.strip().partition("\n")[0])
    return line[:_MAX_REASON].rstrip(". ")
