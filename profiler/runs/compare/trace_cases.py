"""Turns a trace into cases, one for each convolution and each other op."""

from collections import defaultdict
from statistics import fmean, median, quantiles

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.explain.attribution.conv_calls import ConvCall
from profiler.explain.evidence import Evidence
from profiler.explain.ops.convolution import Convolution
from profiler.explain.tables import kernel_rows
from profiler.runs.records import Case, Params
from profiler.trace.activity import own_times
from profiler.trace.events import DeviceEvent, Op, Trace

_MIN_CALLS = 5  # Fewer calls give no usable interquartile range.

Calls = list[tuple[int, list[DeviceEvent]]]  # Each call has its nanoseconds and its kernels.


def trace_cases(trace: Trace) -> list[Case]:
    """Returns the cases. Times are for one call, so two traces may differ in length."""
    evidence = Evidence(trace)
    if trace.truncated or trace.damaged or evidence.lost_launches:
        raise InputError(
            "events are missing from it, so its times would be too low. See `fuseprof trace`, "
            "and record it again."
        )
    convs: dict[tuple[str, str], list[ConvCall]] = defaultdict(list)
    for call in evidence.calls:
        convs[_describe(call.conv), call.conv.pass_].append(call)
    cases = []
    for (name, pass_), group in convs.items():
        calls = [(_time(call, trace), call.events) for call in group]
        cases.append(_case({"conv": name, "pass": pass_}, calls, trace, bool(group[0].conv.stride)))
    for (kind, name), calls in _other_work(evidence).items():
        cases.append(_case({kind: name}, calls, trace, alike=False))
    return [case for case in cases if case.median_us]


def total_us(trace: Trace) -> float:
    """Returns the trace's GPU time, or for a CPU trace the time of its outermost ops."""
    if trace.uses_device:
        return sum(event.duration for event in trace.events) / 1e3
    return sum(op.end - op.start for op in trace.ops if not op.parent) / 1e3


def _other_work(evidence: Evidence) -> dict[tuple[str, str], Calls]:
    """Groups the rest by op, or by kernel where there is no op, as under a CUDA graph."""
    trace = evidence.trace
    groups: dict[tuple[str, str], Calls] = defaultdict(list)
    launched: dict[Op, list[DeviceEvent]] = defaultdict(list)
    for event in trace.events:
        if event.op:
            launched[event.op].append(event)
        else:
            groups["kernel", event.name].append((event.duration, [event]))
    on_device = {op: sum(event.duration for event in events) for op, events in launched.items()}
    for op, time in (on_device if trace.uses_device else own_times(trace)).items():
        if op not in evidence.owners:
            groups["op", op.name].append((time, launched[op]))
    return groups


def _time(call: ConvCall, trace: Trace) -> int:
    on_device = sum(event.duration for event in call.events)
    return on_device if trace.uses_device else call.op.end - call.op.start


def _case(params: Params, calls: Calls, trace: Trace, alike: bool) -> Case:
    """Calls that may differ in shape get a mean, and their spread does not count as noise."""
    times = [time / 1e3 for time, _ in calls]
    events = [event for _, events in calls for event in events]
    quartiles = quantiles(times, method="inclusive") if alike and len(times) >= _MIN_CALLS else None
    return Case(
        params=params,
        variant="",
        status="ok",
        median_us=median(times) if alike else fmean(times),
        iqr_us=quartiles[2] - quartiles[0] if quartiles else None,
        samples=len(times),
        kernels=kernel_rows(replace(trace, events=events), len(times)),
    )


def _describe(conv: Convolution) -> str:
    """Describes all that fixes the arithmetic. Layout, dtype and bias may differ between traces."""
    words = [conv.shapes or "shapes unknown"]
    if conv.transposed:
        words.append("transposed")
    sizes = {"stride": (conv.stride, 1), "pad": (conv.padding, 0), "dilation": (conv.dilation, 1)}
    for name, (values, usual) in sizes.items():
        if values and set(values) != {usual}:
            words.append(
                f"{name} {'×'.join(map(str, values[: 1 if len(set(values)) == 1 else None]))}"
            )
    if conv.gradients and len(conv.gradients) == 1:
        words.append(f"{conv.gradients[0]} only")
    return ", ".join(words)
