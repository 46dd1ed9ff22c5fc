"""Findings about the kernel that does a convolution's maths."""

from collections import Counter
from math import inf
from operator import attrgetter

from profiler.explain.attribution.conv_calls import ConvCall
from profiler.explain.attribution.counted_launches import work_of
from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding, matters, share
from profiler.explain.findings.layout_advice import alternatives, channels_last, is_1d
from profiler.explain.kernels.counters import Limit
from profiler.explain.kernels.names import decode_kernel
from profiler.explain.kernels.rules import CONV_ROLES, DEPTHWISE, DIRECT, Role
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.ops.convolution import Convolution
from profiler.explain.ops.peaks import has_tensor_cores
from profiler.trace.events import DeviceEvent

_FAR = 0.15  # A kernel under this share of the roofline is far from it.
_MIN_CALL_US = 20  # A shorter kernel is bound by latency, which the roofline ignores.
_HEAVY = 2  # Traffic of this many times the tensors' size is worth telling.
_LIMITS: dict[str, str] = {
    Limit.TENSOR_CORES: "Its tensor cores are at their limit, with the pipe {0.tensor_pipe:.0%} "
    "busy, so they mostly multiply padding",
    Limit.MEMORY: "Memory holds it back, at {0.memory:.0%} of its bandwidth",
    Limit.FEW_BLOCKS: "It has too few blocks to fill the card: {0.waves:.2f} of a wave",
    Limit.IDLE_TENSOR_CORES: "Its tensor cores are idle but for {0.tensor_pipe:.0%} of the time, "
    "with memory at {0.memory:.0%}",
    Limit.INSTRUCTIONS: "Ordinary instructions hold it back, at {0.instructions:.0%} of their peak",
    Limit.L2: "The L2 cache holds it back, at {0.l2:.0%} of its bandwidth",
    Limit.L1: "The L1 cache holds it back, at {0.l1:.0%} of its bandwidth",
    Limit.LATENCY: "No unit of the card is busy, so it waits on latency",
}
_NATIVE_OPS = (
    "aten::_conv_depthwise",
    "aten::conv_depthwise",
    "aten::slow_conv",
    "aten::_slow_conv",
    "aten::thnn_conv",
)


def no_tensor_cores(evidence: Evidence) -> Finding | None:
    """A dense convolution runs on the ordinary cores of a card that has tensor cores for it."""
    times: Counter[tuple[Convolution | None, str | None]] = Counter()
    for event in evidence.trace.events:
        info = decode_kernel(event.name)
        if info.tensor_cores is False:
            call = evidence.owners.get(event.op)
            conv = call.conv if call else None
            if not _falls_back(call) and _could_use_tensor_cores(evidence, event, conv):
                times[conv, info.dtype] += event.duration
    cost = evidence.micros(times.total())
    if not matters(evidence, cost):
        return None
    [((conv, dtype), _)] = times.most_common(1)
    channels = {conv.input[1], conv.output[1]} if conv and conv.input and conv.output else set()
    odd = sorted(count for count in channels if count % (4 if dtype == "float32" else 8))
    autotune = "" if evidence.flag("benchmark") else ", or cudnn.benchmark"
    if dtype == "float32" and evidence.flag("tf32") is False:
        advice = "TF32 is off. If the precision allows, turn it on or use float16 or bfloat16."
    elif conv and conv.weight and conv.stride == conv.weight[2:] and not conv.transposed:
        advice = (
            "Its windows do not overlap, so it is a matrix product: try a reshape and F.linear."
        )
    elif odd:
        advice = f"Try padding {odd[0]} channels to {-(-odd[0] // 8) * 8}{autotune}."
    else:
        options = alternatives(
            channels_last(evidence, conv),
            not channels and "channel counts that are multiples of 8",
            not evidence.flag("benchmark") and "cudnn.benchmark",
        )
        advice = f"Try {options or 'another dtype'}."
    message = f"{share(evidence, cost)} convolves without tensor cores{_mostly(conv)}."
    return Finding("no_tensor_cores", message, cost, advice)


def _could_use_tensor_cores(
    evidence: Evidence, event: DeviceEvent, conv: Convolution | None
) -> bool:
    info = decode_kernel(event.name)
    if conv is None and info.role not in CONV_ROLES:
        return False
    if info.algorithm == DEPTHWISE or (conv and conv.depthwise):
        return False
    if info.algorithm == DIRECT and not (conv and conv.groups == 1):  # It may be depthwise.
        return False
    return has_tensor_cores(evidence.trace.cards.get(event.device), info.dtype)


def native_fallback(evidence: Evidence) -> Finding | None:
    """PyTorch runs a convolution with its own kernels, and not with cuDNN's or MIOpen's."""
    times: Counter[Convolution | None] = Counter()
    suspects = {row.name for row in evidence.kernels if row.algorithm}
    for event in (event for event in evidence.trace.events if event.name in suspects):
        role, call = decode_kernel(event.name).role, evidence.owners.get(event.op)
        if call is None:  # Outside a convolution, an im2col kernel may belong to `unfold`.
            native = role in CONV_ROLES and _is_native(event.name)
        elif role is Role.MATRIX_PRODUCT:
            native = _falls_back(call)
        else:
            native = _is_native(event.name)
        if native:
            times[call.conv if call else None] += event.duration
    cost = evidence.micros(times.total())
    if not matters(evidence, cost):
        return None
    [(conv, _)] = times.most_common(1)
    layout = channels_last(evidence, conv)
    library = "MIOpen" if evidence.on_rocm else "cuDNN"
    if conv and conv.weight and min(conv.weight[2:]) > 11:
        advice = "For a kernel this large, try a convolution by FFT (torch.fft), and measure it."
    elif conv and conv.depthwise and conv.dtype == "bfloat16":
        advice = f"Try {alternatives(layout, 'float16')}, which can reach {library}. Measure it."
    else:
        advice = f"Check that {library} is enabled"
        advice += f", then try {layout}, which can reach it. " if layout else ". "
        advice += "Measure it: PyTorch's kernel is sometimes the faster one."
    message = f"{share(evidence, cost)} convolves with PyTorch's own kernels{_mostly(conv)}."
    return Finding("native_fallback", message, cost, advice)


def _falls_back(call: ConvCall | None) -> bool:
    names = [call.op.name, *call.inner_ops] if call else []
    return any(name.startswith(_NATIVE_OPS) for name in names)


def _is_native(name: str) -> bool:
    info = decode_kernel(name)
    return info.library == "ATen" and info.algorithm is not None


def far_from_roofline(evidence: Evidence) -> Finding | None:
    """The maths is far slower than the card allows, for no cause that another finding names."""
    gaps = {row: gap for row in evidence.convs if (gap := _roofline_gap(row))}
    cost = sum(gaps.values())
    if not matters(evidence, cost, 0.2):
        return None
    worst = max(gaps, key=lambda row: gaps[row])
    reached = 1 - gaps[worst] / (worst.maths_us or 0)
    advice = "" if evidence.flag("benchmark") else "Try cudnn.benchmark, in a fresh process; then "
    other_layout = channels_last(evidence, worst) or (not is_1d(worst) and "the contiguous layout")
    options = alternatives(other_layout, "16" not in (worst.dtype or "") and "a 16-bit dtype")
    advice += f"try {options or 'a larger batch'}"
    advice += ". Narrow layers rarely fill a kernel's tiles."
    return Finding(
        "far_from_roofline",
        f"The maths of {_describe(worst)} reaches {reached:.0%} of the card's {worst.bound} "
        f"roofline.{_counted_limit(evidence, worst)} Gaps like this are {share(evidence, cost)}.",
        cost,
        advice[0].upper() + advice[1:],
    )


def _counted_limit(evidence: Evidence, row: ConvRow) -> str:
    """Says what the counters of the row's main kernel show, if it has any."""
    fields = attrgetter(*Convolution.__struct_fields__)
    events = (e for call in evidence.calls if fields(call.conv) == fields(row) for e in call.events)
    found = (evidence.counters.get(work_of(e)) for e in events if e.name == row.main_kernel)
    if not (counters := next(filter(None, found), None)) or not counters.limit:
        return ""
    text = _LIMITS[counters.limit].format(counters)
    times = (counters.moved_bytes or 0) * row.calls / (row.least_bytes or inf)
    traffic = f", and it moves {times:.1f} times its tensors' size" if times >= _HEAVY else ""
    return f" {text}{traffic}."


def _roofline_gap(row: ConvRow) -> float | None:
    if not (row.roofline_share and row.maths_us and row.main_kernel) or row.unknown_us:
        return None
    if _is_native(row.main_kernel) or (row.tensor_cores is False and not row.depthwise):
        return None
    floor = row.roofline_share * row.total_us
    if row.maths_us / row.calls < _MIN_CALL_US or floor >= _FAR * row.maths_us:
        return None
    return row.maths_us - floor


def _mostly(conv: Convolution | None) -> str:
    return f", above all {_describe(conv)}" if conv and conv.input else ""


def _describe(conv: Convolution) -> str:
    return f"{conv.shapes} (backward)" if conv.pass_ == "backward" else f"{conv.shapes}"
