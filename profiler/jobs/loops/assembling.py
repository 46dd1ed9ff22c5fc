"""Turns what a loop's processes left behind into a run, with one case for each rank.

A costly step that comes round is a further case.
"""

import gzip
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.explain.attribution.modules import any_attributed, module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.findings import Finding, costliest_first, find_causes
from profiler.explain.findings.loops.costly_step import costly_step
from profiler.explain.fusion.groups import fused_groups
from profiler.explain.steps.loop import COMMUNICATION
from profiler.explain.tables import cpu_op_rows, range_rows
from profiler.jobs.loops.raw import RawRecording, Steps, Timing, load_raws
from profiler.jobs.loops.trace_text import marked_trace
from profiler.runs.folder import save_file, save_run, trace_name
from profiler.runs.records import COSTLY_STEP, ONE_TOKEN, STEP, Case, Run
from profiler.trace.events import Launch, Op, Trace
from profiler.trace.reader import parse_trace
from profiler.trace.spans import SpanKind, span_kind
from profiler.trace.steps import select_steps

STEPS_NEEDED = 20  # A loop with no workers is recorded within about this many.
NO_ROOM = "Free some space, or give another folder with --out."
_CHUNK_BYTES = 1 << 20


class Assembled(NamedTuple):
    """A run, and the text of each case's trace."""

    run: Run
    traces: list[bytes | None]
    key: str  # This is the key of the first process that the run reports.

    def store(self, folder: Path) -> None:
        """Saves the run. A trace for which there is no room is left out, with a warning."""
        cases = self.run.cases
        for index, (case, text) in enumerate(zip(cases, self.traces, strict=True)):
            name = trace_name(index, case.variant, len(cases))
            try:
                if text:
                    save_file(folder, name, gzip.compress(text, 6), "Its trace is left out.")
                    case.trace = name
            except InputError as error:  # The warning is stored and shared, so it names no path.
                case.warnings.append(str(error).replace(f" {folder}:", " the run folder:", 1))
        save_run(folder, self.run, NO_ROOM)


def assemble_run(
    scratch: Path, name: str, notes: list[str], variant: str = STEP
) -> Assembled | None:
    """Returns the run, or None if no step was timed."""
    if not (raws := _reported(load_raws(scratch))):
        return None
    usual = [_case(scratch, raw, raw.usual, variant) for raw in raws]
    costly = []
    for raw, (case, _) in zip(raws, usual, strict=True):
        if raw.costly and raw.period:
            costly.append(_case(scratch, raw, raw.costly, COSTLY_STEP))
            _relate(case, costly[-1][0], raw.period)
    cases = [case for case, _ in usual]
    slowest = _slowest(cases)
    raw = raws[cases.index(slowest)]
    run = Run(
        scenario=name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        complete=True,
        planned=len(usual + costly),
        baseline=STEP,
        notes=[*notes, raw.step_is],
        environment=raws[0].environment,
        cases=[case for case, _ in usual + costly],
        step_us=raw.usual.live.step_us,
        breakdown=slowest.breakdown,
        findings=slowest.findings,
        memory=slowest.memory,
        slowest_rank=raw.rank,
    )
    return Assembled(run, [text for _, text in usual + costly], raws[0].key)


def add_finding(run: Run, finding: Finding) -> Run:
    """Makes this the first finding of the run and its cases, and drops any with the same code."""
    usual: list[Run | Case] = [run, *(it for it in run.cases if it.variant != COSTLY_STEP)]
    for each in usual:
        each.findings = [finding, *(it for it in each.findings if it.code != finding.code)]
    return run


def _reported(raws: list[RawRecording]) -> list[RawRecording]:
    """Picks the processes whose steps are the script's own, and gives each a rank of its own."""

    def standing(raw: RawRecording) -> tuple[int, bool, bool]:
        return raw.priority, raw.rank is not None, raw.rank is not None or bool(raw.usual.recorded)

    raws = [raw for raw in raws if raw.usual.timing or raw.usual.recorded]
    best = max(map(standing, raws), default=None)
    raws = [raw for raw in raws if standing(raw) == best]
    if len(raws) > 1 and raws[0].rank is None:
        return [replace(raw, rank=rank) for rank, raw in enumerate(raws)]
    # A rank that was started again counts once, with its recording if it has one.
    by_rank = {raw.rank: raw for raw in sorted(raws, key=lambda raw: bool(raw.usual.recorded))}
    return sorted(by_rank.values(), key=lambda raw: raw.rank or 0)


def _case(
    scratch: Path, raw: RawRecording, steps: Steps, variant: str
) -> tuple[Case, bytes | None]:
    case = _timed_case(raw, steps, variant)
    if not steps.recorded:
        return case, None
    text = marked_trace(scratch, steps, raw.pid)
    try:
        _explain(case, raw, steps, text)
    except InputError as error:
        case.warnings.append(f"Its trace cannot be read: {error}")
    return case, text


def _timed_case(raw: RawRecording, steps: Steps, variant: str) -> Case:
    warnings = [*raw.warnings]
    timing = steps.timing or Timing.of([(it.end_ns - it.start_ns) / 1e3 for it in steps.recorded])
    assert timing
    if not steps.timing:
        warnings.append("Every step ran under the profiler, so the median is too high.")
    if not steps.recorded and not raw.warnings:
        warnings.append(
            f"It ended after {raw.steps_seen} steps, before any was recorded. A breakdown needs "
            f"about {STEPS_NEEDED}, and more if a DataLoader has workers."
        )
    elif not raw.settled and steps is raw.usual:
        warnings.append("The step time had not settled when it was measured.")
    median_us = steps.live.step_us or timing.median_us
    return Case(
        params={} if raw.rank is None else {"rank": raw.rank},
        variant=variant,
        status="ok",
        device=raw.environment.device,
        device_name=raw.environment.device_name,
        device_uuid=raw.device_uuid,
        median_us=median_us,
        mean_us=steps.live.mean_step_us,
        iqr_us=timing.iqr_us,
        samples=timing.samples,
        process_medians_us=[median_us],
        warnings=warnings,
    )


def _explain(case: Case, raw: RawRecording, recorded: Steps, text: bytes) -> None:
    trace = parse_trace(text[at : at + _CHUNK_BYTES] for at in range(0, len(text), _CHUNK_BYTES))
    steps, env = len(recorded.recorded), raw.environment
    trace = select_steps(trace, [range(it.number, it.number + 1) for it in recorded.recorded])
    if raw.per_call:
        trace = _without_other_threads(trace, case)
    evidence = Evidence(trace, repeats=steps, flags=env.flags, is_loop=True)
    case.kernels = evidence.kernels if trace.uses_device else cpu_op_rows(trace, steps)
    case.convs, case.matmuls, case.roofline = evidence.convs, evidence.matmuls, evidence.roofline
    case.findings = [
        replace(it, per_step=it.per_step or it.size_bytes is None)
        for it in find_causes(evidence)
        # The cache of keys and values is meant to grow with each token.
        if not (it.code == "memory_growth" and ONE_TOKEN in raw.step_is)
    ]
    case.memory = evidence.usage.memory() if evidence.usage else None
    case.ranges = range_rows(trace, steps)
    case.breakdown, case.fused = evidence.breakdown, fused_groups(evidence) or None
    case.modules = rows if any_attributed(rows := module_rows(evidence)) else []
    if trace.events and not evidence.lost_launches:
        case.device_time_us = evidence.device_time_us
    if raw.rank is not None:
        loop = evidence.loop
        waiting = loop.transfers[COMMUNICATION] or loop.time_in(SpanKind.COMMUNICATION)
        case.communication_us = evidence.micros(waiting.total)


def _without_other_threads(trace: Trace, case: Case) -> Trace:
    """The GPU's events are recorded for every thread, but the ops only for the step's own."""

    def is_own(event: Launch | Op) -> bool:
        return any(
            it.thread == event.thread and it.start <= event.start < it.end for it in trace.steps
        )

    launches = {launch for launch in trace.launches if launch.op or is_own(launch)}
    events = [event for event in trace.events if event.launch in launches]
    if len(events) < len(trace.events):
        case.warnings.append(
            "Other threads used the GPU during the recorded steps. Their work is left out, so it "
            "shows as idle time."
        )
    spans = [span for span in trace.spans if span_kind(span.name) != SpanKind.SYNC or is_own(span)]
    own = [launch for launch in trace.launches if launch in launches]
    return replace(trace, events=events, launches=own, spans=spans, whole=None)


def _relate(usual: Case, costly: Case, period: int) -> None:
    """Counts the costly step into the mean of the usual one, and gives that a finding about it."""
    usual_us, costly_us = usual.mean_us or 0, costly.median_us or 0
    costly.period, usual.mean_us = period, usual_us + (costly_us - usual_us) / period
    where = next((each.where for each in costly.findings if each.where), None)
    found = costly_step(period, usual_us, costly_us, costly.breakdown, where)
    usual.findings = costliest_first([found, *usual.findings])


def _slowest(cases: list[Case]) -> Case:
    """Ranks that communicate have one step time. The slowest is the one that others wait for."""
    if all(case.communication_us for case in cases):
        return min(cases, key=lambda case: case.communication_us or 0)
    return max(cases, key=lambda case: case.mean_us or case.median_us or 0)
