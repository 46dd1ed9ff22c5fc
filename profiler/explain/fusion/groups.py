"""What was fused and what was left apart, from the kernels and ops that ran."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from profiler.explain.attribution.conv_calls import ConvCall
from profiler.explain.evidence import Evidence
from profiler.explain.fusion.fused import Fused
from profiler.explain.kernels.names import decode_kernel
from profiler.explain.kernels.rules import CONV_ROLES, Role
from profiler.trace.events import DeviceEvent, Op

ACTIVATIONS = re.compile(
    r"relu6?|relu/clamp|leaky_relu|hardtanh|hardswish|gelu|silu|elu|mish|selu|prelu"
)
_GENERATED = re.compile(r"(?:^|^triton_(\w{3})_|(cpp)_)fused_(\w+?)(?:_\d+)*$")
_LONG_OP_NAMES = re.compile(
    r"(?:[a-z]+_norm|leaky_relu|to_copy|as_strided|[a-z]+_pool\dd(?:_with_indices)?|[^_]+)(?:_backward)?"
)


_NO_WORK = re.compile(r"view|permute|as_strided|transpose|t|(un)?squeeze|expand|reshape")


def fused_groups(evidence: Evidence) -> list[Fused] | None:
    """Returns the distinct groups that were fused, or None if the trace cannot tell."""
    trace = evidence.trace
    groups = list(library_groups(evidence))
    if trace.uses_device:
        names = [row.name for row in evidence.kernels if row.library in ("NNC", "Triton")]
        if any(row.library == "nvFuser" for row in evidence.kernels):
            groups.append(Fused("unnamed ops", "nvFuser"))
    else:
        names = list(dict.fromkeys(op.name for op in trace.ops))
    groups += filter(None, map(generated_group, names))
    if groups:
        return list(dict.fromkeys(groups))
    # cuDNN's fused op runs the same kernels as its plain one, and a CUDA graph hides the ops.
    hidden = any(not e.op and decode_kernel(e.name).role in CONV_ROLES for e in trace.events)
    if (hidden and not unfused_chains(evidence)) or evidence.lost_launches:
        return None
    return []


def library_groups(evidence: Evidence) -> Counter[Fused]:
    """Counts the calls of each fused op of cuDNN, MIOpen, oneDNN or ours in the whole trace."""
    groups = Counter(
        Fused(f"conv+{call.conv.fused}", _library_of(call.op.name))
        for call in evidence.calls
        if call.conv.fused
    )
    for p in (p for p in evidence.primitives if p.post_ops):
        ops = "+".join([p.name.replace("convolution", "conv"), *p.post_ops])
        groups[Fused(ops, "oneDNN")] += round(p.calls * evidence.repeats)
    return groups


def _library_of(op_name: str) -> str:
    if op_name.startswith("fuseprof::"):
        return "fuseprof"
    return "MIOpen" if "miopen" in op_name else "cuDNN"


def generated_group(name: str, least: int = 2) -> Fused | None:
    """Reads the ops from the name of a kernel that NNC or Inductor generated."""
    found = _GENERATED.search(name)
    if not found:
        return None
    kind = found[1] or found[2]
    ops = _LONG_OP_NAMES.findall(re.sub(r"native_|_legit|_no_training|_functional", "", found[3]))
    # Outside templates, Inductor names a convolution or product only for taking over its bias or
    # layout.
    if kind != "tem":
        ops = [op.replace("addmm", "bias") for op in ops if not op.startswith("convolution")]
    ops = [op for op in ops if not (kind and _NO_WORK.fullmatch(op))]
    return Fused("+".join(ops), "Inductor" if kind else "NNC") if len(ops) >= least else None


@dataclass(slots=True)
class Chain:
    """The adds and the activation that ran straight after a forward convolution."""

    call: ConvCall | None  # This is None under a CUDA graph.
    names: list[str] = field(default_factory=list)
    duration: int = 0


def unfused_chains(evidence: Evidence) -> list[Chain]:
    """Finds each forward convolution that is followed by a separate activation."""
    chains = []
    current: dict[object, Chain | None] = {}
    work = _device_work(evidence) if evidence.trace.uses_device else _host_work(evidence)
    for queue, item, duration in work:
        chain = current.get(queue)
        if isinstance(item, Chain):
            current[queue] = item
        elif chain and (item in ("add", "add_") or ACTIVATIONS.fullmatch(item.rstrip("_"))):
            chain.names.append(item)
            chain.duration += duration
            if not item.startswith("add"):
                chains.append(chain)
                current[queue] = None
        elif chain:
            current[queue] = None
    return chains


# Work comes in the order in which it ran. Each item has its stream or thread, a new chain for a
# convolution or else an op's name, and its time.
_Work = Iterator[tuple[object, Chain | str, int]]


def _device_work(evidence: Evidence) -> _Work:
    for event in evidence.trace.events:
        if call := evidence.owners.get(event.op):
            if event is call.events[-1]:
                yield (event.device, event.stream), Chain(call) if _fusable(call) else "", 0
        elif (item := _loose_item(event)) is not None:
            yield (event.device, event.stream), item, event.duration


def _loose_item(event: DeviceEvent) -> Chain | str | None:
    info = decode_kernel(event.name)
    if info.library == "ATen" and info.role is Role.ELEMENTWISE:
        return _as_written(event.op).name.removeprefix("aten::") if event.op else info.label
    if not event.op and info.role is Role.FORWARD:
        return Chain(None)
    if not event.op and info.role in (Role.LAYOUT_CHANGE, Role.PADDING):
        return None  # This is one of the convolution's own helper kernels.
    return ""


def _host_work(evidence: Evidence) -> _Work:
    for op in evidence.trace.ops:
        if call := evidence.owners.get(op):
            if op is call.op:
                yield op.thread, Chain(call) if _fusable(call) else "", 0
        elif op.name.startswith("aten::") and _as_written(op) is op:
            yield op.thread, op.name.removeprefix("aten::"), op.end - op.start


def _fusable(call: ConvCall) -> bool:
    return call.conv.pass_ == "forward" and not call.conv.fused


def _as_written(op: Op) -> Op:
    """Returns the op that the program called, such as `relu_` for the `clamp_min_` inside it."""
    while op.parent and op.parent.name.startswith("aten::"):
        op = op.parent
    return op
