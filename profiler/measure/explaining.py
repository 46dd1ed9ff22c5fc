"""Fills in a case's tables and findings from its trace, the card's peaks and the counters."""

import torch

from profiler.backends.interface import Prepared
from profiler.explain.attribution.counted_launches import Work, launches_to_count
from profiler.explain.evidence import Evidence
from profiler.explain.findings import find_causes
from profiler.explain.fusion.groups import fused_groups
from profiler.explain.kernels.counters import Counters
from profiler.explain.ops.convolution import Convolution
from profiler.explain.ops.peaks import Peaks, datasheet
from profiler.explain.tables import cpu_op_rows, kernel_rows, range_rows
from profiler.measure.case_spec import CaseSpec
from profiler.measure.collectors.counters import NoCounters, collect_counters
from profiler.measure.collectors.peaks import measured_peaks
from profiler.runs.records import Case
from profiler.trace.events import Trace

_COUNTERS_TIMEOUT_S = 120  # The time for preparing the case again is added to this.


def explain_case(
    case: Case,
    spec: CaseSpec,
    prepared: Prepared,
    trace: Trace,
    steps: int,
    given: Convolution | None,
) -> Evidence:
    """Fills in the case from a trace of this many calls, and returns the evidence."""
    env, on_gpu = spec.environment, spec.device.type == "cuda"
    evidence = Evidence(
        trace,
        peaks=_peaks(case, trace, spec.device),
        repeats=steps,
        median_us=case.median_us,
        flags=env.flags,
        primitives=case.primitives,
        given=given,
        counters=_counters(case, spec, prepared, trace, steps) if spec.settings.counters else {},
    )
    case.kernels = evidence.kernels if on_gpu else cpu_op_rows(trace, steps)
    case.convs, case.findings = evidence.convs, find_causes(evidence)
    case.matmuls, case.roofline = evidence.matmuls, evidence.roofline
    case.fused, case.ranges = fused_groups(evidence), range_rows(trace, steps)
    if trace.events and not evidence.lost_launches:
        case.device_time_us = evidence.device_time_us
    if on_gpu and any(isinstance(row.calls, float) for row in case.kernels):
        case.warnings.append(
            "Calls ran different kernels, or some were lost, so the kernel table is an "
            "average. Compare the trace's steps with `fuseprof trace --steps`."
        )
    return evidence


def _peaks(case: Case, trace: Trace, device: torch.device) -> Peaks:
    cards = {trace.cards.get(event.device) for event in trace.events}
    if all(map(datasheet, cards)) or not (measured := measured_peaks(device)):
        return Peaks()
    case.notes.append(
        "This card has no built-in peaks, so its roofline is that of a large copy and a large "
        "product, as measured. A kernel can pass it."
    )
    return Peaks(measured=measured)


def _counters(
    case: Case, spec: CaseSpec, prepared: Prepared, trace: Trace, steps: int
) -> dict[Work, Counters]:
    """Reads the counters in another process, after the timing. A failure is only a warning."""
    if spec.device.type != "cuda" or torch.version.hip:
        case.warnings.append("No counters: they need an NVIDIA GPU. Leave out --counters.")
        return {}
    if not (launches := launches_to_count(trace, kernel_rows(trace), steps)):
        return {}
    plan = prepared.tuning and prepared.files.get(prepared.tuning.plan or "")
    program, job = spec.rerun(plan.decode() if plan else None)
    timeout_s = _COUNTERS_TIMEOUT_S + 2 * (case.first_call_us or 0) / 1e6
    torch.cuda.empty_cache()
    try:
        major, _ = torch.cuda.get_device_capability(spec.device)
        card_name = torch.cuda.get_device_name(spec.device)
        return collect_counters(program, job, launches, major, timeout_s, card_name)
    except NoCounters as error:
        case.warnings.append(f"No counters: {error}")
        return {}
