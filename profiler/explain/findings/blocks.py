"""Findings about blocks of several ops, which tuning can rewrite as one."""

import re
from collections import Counter
from collections.abc import Iterator
from math import prod

from profiler.explain.attribution.conv_calls import ConvCall
from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import Finding, matters, share
from profiler.explain.ops.conv_arguments import read_shape
from profiler.explain.ops.convolution import Convolution, Shape
from profiler.trace.events import Op
from profiler.trace.memory_ops import NEAREST_UPSAMPLING

_CONVERSIONS = {"aten::to", "aten::_to_copy", "aten::contiguous"}
_CONCATENATION = re.compile("aten::cat")
_NORMS = {"aten::group_norm", "aten::instance_norm", "aten::native_group_norm_backward"}
_COMPILED_STATISTICS = re.compile(r"triton_(red|per)_fused\w*group_norm")
_LEAST_SHARE_OF_NORMS = 0.1


def upsampled_input(evidence: Evidence) -> Finding | None:
    """A convolution multiplies each repeated pixel of its input again and again."""
    if not any(map(NEAREST_UPSAMPLING.fullmatch, evidence.trace.op_names)):
        return None
    blocks = [*_upsampled_convolutions(evidence)]
    times = _times_of(
        evidence, {op for upsampling, call, _ in blocks for op in (upsampling, call.op)}
    )
    cost = evidence.micros(
        round(sum(times[op] + times[call.op] * (1 - kept) for op, call, kept in blocks))
    )
    if not matters(evidence, cost):
        return None
    return Finding(
        "upsampled_input",
        f"{share(evidence, cost)} repeats pixels, and multiplies the copies in a convolution.",
        cost,
        "One transposed convolution of the small image gives the same result. --tune tries it.",
    )


def concatenated_input(evidence: Evidence) -> Finding | None:
    """A convolution's input is copied together from parts that it could read where they lie."""
    if not (evidence.trace.uses_device and "aten::cat" in evidence.trace.op_names):
        return None
    copies = {op for op, _ in _before_convolutions(evidence, _CONCATENATION)}
    cost = evidence.micros(_times_of(evidence, copies).total())
    if not matters(evidence, cost):
        return None
    return Finding(
        "concatenated_input",
        f"{share(evidence, cost)} concatenates tensors for the convolution that follows.",
        cost,
        "In inference, a kernel can read the parts where they lie. --tune tries that.",
    )


def slow_norms(evidence: Evidence) -> Finding | None:
    """Group and instance norms convert channels last, or read it out of order."""
    if not evidence.trace.uses_device:
        return None
    has_norms = not evidence.trace.op_names.isdisjoint(_NORMS)
    norms = {op for op in evidence.trace.ops if op.name in _NORMS} if has_norms else set()
    outermost = {op for op in norms if op.parent not in norms}
    cost = evidence.micros(_times_of(evidence, outermost).total())
    cost += sum(row.total_us for row in evidence.kernels if _COMPILED_STATISTICS.match(row.name))
    if not matters(evidence, cost, _LEAST_SHARE_OF_NORMS):
        return None
    return Finding(
        "slow_norms",
        f"{share(evidence, cost)} goes to group or instance norms, which suit channels last badly.",
        cost,
        "Their statistics can come from sums by channel, and the rest can join the activation. "
        "--tune tries that.",
    )


def _upsampled_convolutions(evidence: Evidence) -> Iterator[tuple[Op, ConvCall, float]]:
    """Yields each upsampling that a convolution reads next, and the arithmetic that is needed."""
    for op, call in _before_convolutions(evidence, NEAREST_UPSAMPLING):
        small = read_shape(op.inputs.decode()[0].dims) if op.inputs else None
        if kept := small and _share_needed(small, call.conv):
            yield op, call, kept


def _before_convolutions(
    evidence: Evidence, name: re.Pattern[str]
) -> Iterator[tuple[Op, ConvCall]]:
    """Yields each op of this name whose thread runs a convolution next, and that convolution."""
    pending: dict[str, Op] = {}  # This is each thread's last such op.
    for op in evidence.trace.ops:
        if name.fullmatch(op.name):
            pending[op.thread] = op
        elif (last := pending.get(op.thread)) and op.start >= last.end:
            if call := evidence.owners.get(op):
                yield last, call
            elif not op.name.startswith("aten::") or _only_converts(op):
                continue
            del pending[op.thread]


def _only_converts(op: Op) -> bool:
    """`conv2d` itself only casts and calls the op that describes the convolution."""
    return "conv" in op.name or any(it.name in _CONVERSIONS for it in op.lineage())


def _share_needed(small: Shape, conv: Convolution) -> float | None:
    """Returns None unless the convolution reads a whole multiple of this image, densely."""
    if not (conv.input and conv.weight and conv.stride and conv.dilation) or conv.transposed:
        return None
    is_dense = conv.pass_ == "forward" and max(*conv.stride, *conv.dilation) == 1
    if not (is_dense and small[:2] == conv.input[:2] and len(small) == len(conv.input)):
        return None
    axes = [*zip(small[2:], conv.input[2:], conv.weight[2:], strict=False)]
    if not all(before and taps and after and after % before == 0 for before, after, taps in axes):
        return None
    factors_and_taps = ((after // before, taps) for before, after, taps in axes)
    return prod((taps + factor - 1) / (taps * factor) for factor, taps in factors_and_taps)


def _times_of(evidence: Evidence, ops: set[Op]) -> Counter[Op]:
    """Returns each op's device time with that of the ops inside it, or on a CPU its own time."""
    if not evidence.trace.uses_device:
        return Counter({op: op.end - op.start for op in ops})
    times = Counter[Op]()
    for event in evidence.trace.events if ops else ():
        for op in ops.intersection(event.op.lineage() if event.op else ()):
            times[op] += event.duration
    return times
