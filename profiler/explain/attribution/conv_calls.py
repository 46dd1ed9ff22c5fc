"""Finds each call of a convolution in a trace, with the device events that it launched."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from msgspec.structs import replace

from profiler.explain.kernels.names import decode_kernel
from profiler.explain.kernels.rules import Role
from profiler.explain.ops.conv_arguments import read_convolution, signatures
from profiler.explain.ops.convolution import Convolution, Shape
from profiler.trace.events import Allocation, DeviceEvent, Op, Trace

# These ops are given the input after any change of its layout.
_LIBRARY_OPS = {
    f"aten::{library}_convolution{ending}"
    for library in ("cudnn", "miopen")
    for ending in ("", "_transpose")
}


@dataclass(slots=True, eq=False)
class ConvCall:
    """One call of a convolution, with the ops inside it and the device events that it launched."""

    op: Op  # This is the outermost op that describes the convolution.
    conv: Convolution
    inner_ops: set[str] = field(default_factory=set)
    events: list[DeviceEvent] = field(default_factory=list)
    lost_kernels: bool = False
    allocations: list[Allocation] = field(default_factory=list)

    @property
    def workspace(self) -> list[Allocation]:
        """What it allocated and released again: the library's scratch, and copies in its layout."""
        return [it for it in self.allocations if it.release and it.release.start <= self.op.end]

    @property
    def workspace_bytes(self) -> int | None:
        """The most workspace that it held at once, if the trace has its allocations."""
        changes = [(it.start, it.size_bytes) for it in self.workspace]
        changes += [(it.release.start, -it.size_bytes) for it in self.workspace if it.release]
        held = accumulate((size for _, size in sorted(changes)), initial=0)
        return max(held) if self.allocations else None


def conv_calls(trace: Trace) -> dict[Op | None, ConvCall]:
    """Maps each op that is part of a convolution to that convolution's call."""
    owners: dict[Op | None, ConvCall] = {}
    calls = []
    for op in trace.ops:
        if call := owners.get(op.parent):
            owners[op] = call
            if "conv" in op.name:
                call.inner_ops.add(op.name)
            if op.name in _LIBRARY_OPS:
                call.conv = _with_layout_of(call.conv, read_convolution(op.name, op.inputs))
        elif op.inputs and signatures(op.name) and op not in trace.redispatching_ops:
            owners[op] = ConvCall(op, read_convolution(op.name, op.inputs))
            calls.append(owners[op])
    for event in trace.events:
        if call := owners.get(event.op):
            call.events.append(event)
    for launch in trace.launches:
        if launch.lost and (call := owners.get(launch.op)):
            call.lost_kernels = True
    for each in trace.allocations:
        is_made = each.size_bytes > 0 and each.address is not None and not each.failed
        if is_made and (each.device != "cpu") == trace.uses_device and each.op in owners:
            owners[each.op].allocations.append(each)
    _infer_unrecorded(calls)
    return owners


@lru_cache(maxsize=4096)
def _with_layout_of(conv: Convolution, inner: Convolution) -> Convolution:
    """A library may lack the layout that was asked for, as cuDNN does in float64."""
    shape = inner.input
    # With one channel or one pixel, the strides fit both layouts.
    telling = shape and shape == conv.input and shape[1] > 1 and max(shape[2:]) > 1
    if telling and {inner.layout, conv.layout} == {"contiguous", "channels_last"}:
        return replace(conv, layout=inner.layout)
    return conv


def _infer_unrecorded(calls: list[ConvCall]) -> None:
    """Older traces lack the scalar arguments. Some follow from the ops and kernels that ran."""
    forwards: dict[tuple[Shape | None, Shape | None], set[bool | None]] = defaultdict(set)
    for call in sorted(calls, key=lambda call: call.conv.pass_ == "backward"):
        conv = call.conv
        if conv.pass_ == "forward":
            if conv.transposed is None:
                conv = replace(conv, transposed=_back_end_transposes(call.inner_ops))
            forwards[conv.input, conv.weight].add(conv.transposed)
        else:
            kinds = forwards[conv.input, conv.weight]
            if conv.transposed is None and conv.input and len(kinds) == 1:
                conv = replace(conv, transposed=next(iter(kinds)))
            if conv.gradients is None:
                conv = replace(conv, gradients=_gradients(call))
        call.conv = _completed(conv)


_completed = lru_cache(maxsize=4096)(Convolution.completed)


def _back_end_transposes(inner_ops: set[str]) -> bool | None:
    back_ends = inner_ops - {"aten::_convolution", "aten::convolution_overrideable"}
    return any("transpose" in name for name in back_ends) if back_ends else None


def _gradients(call: ConvCall) -> tuple[str, ...] | None:
    endings = {"data": "_backward_input", "weight": "_backward_weight"}
    named = [g for g, end in endings.items() if any(end in op for op in call.inner_ops)]
    if named:
        return tuple(named)
    # One role alone proves nothing: the other gradient may have run as a plain matrix product.
    roles = {decode_kernel(event.name).role for event in call.events}
    return ("data", "weight") if {Role.DATA_GRADIENT, Role.WEIGHT_GRADIENT} <= roles else None
