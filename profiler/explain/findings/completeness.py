"""Findings about what the trace lacks."""

from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding

_CATEGORIES_NAMED = 5


def trace_truncated(evidence: Evidence) -> Finding | None:
    """The file ends early, or has stretches that cannot be read."""
    trace = evidence.trace
    if not (trace.truncated or trace.damaged):
        return None
    cut_early = trace.truncated and trace.cards and not trace.events  # Ops are written first.
    faults = ["ends before its last event"] if trace.truncated else []
    if trace.damaged:
        faults.append(f"has unreadable events ({trace.damaged})")
    return Finding(
        "trace_truncated",
        f"The file {' and '.join(faults)}. The figures cover only its whole events"
        + (", and any GPU work lies beyond the cut." if cut_early else "."),
        None,
        "Copy or export it again, and check that the writer was not killed or out of disk.",
    )


def kernels_lost(evidence: Evidence) -> Finding | None:
    """Work went to a GPU, and its kernels are not in the trace."""
    trace, lost = evidence.trace, evidence.lost_launches
    if (
        trace.uses_device
        and not trace.events
        and not trace.truncated
        and (lost or not trace.launches)
    ):
        return Finding(
            "kernels_lost",
            "This ran on a GPU, but the trace has none of its kernels"
            + (f" ({lost} were launched)." if lost else "."),
            None,
            "Check that the activities include ProfilerActivity.CUDA, that no other profiler "
            "(Nsight, DCGM) holds CUPTI, and that CUPTI matches the driver.",
        )
    if not lost:
        return None
    launched = sum("Launch" in launch.name for launch in trace.launches)
    if trace.untimed == lost:
        fault = f"{lost} of {lost + len(trace.events)} kernels have no time"
    else:
        fault = f"{lost} of {launched} launches have no kernel"
    return Finding(
        "kernels_lost",
        f"{fault} in the trace, so its GPU time is too low.",
        None,
        "Record again with fewer steps, and call torch.cuda.synchronize() before the profiler "
        "stops.",
    )


def events_unread(evidence: Evidence) -> Finding | None:
    """The trace has no CUDA or ROCm work, but events of another kind, such as an NPU's."""
    trace = evidence.trace
    if trace.events or not trace.unread:
        return None
    counts = [f"{name[:60]} ({count:,})" for name, count in trace.unread.items()]
    return Finding(
        "events_unread",
        f"Events of these categories were not read: {', '.join(counts[:_CATEGORIES_NAMED])}"
        f"{' and more' if counts[_CATEGORIES_NAMED:] else ''}. If they are an accelerator's, its "
        "time is missing: every time here is the host's.",
        None,
        "Open the trace in Perfetto, or in that accelerator's own profiler.",
    )
