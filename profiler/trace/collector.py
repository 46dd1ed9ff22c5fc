"""Sorts raw events into ops, launches, device events and steps."""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

import msgspec

from profiler.errors import InputError
from profiler.trace.decoding import RawArgs, RawEvent
from profiler.trace.events import (
    ACCUMULATE_GRAD,
    MATMUL_OP,
    SCOPE,
    STACK_SCOPE,
    Allocation,
    DeviceEvent,
    Inputs,
    Launch,
    Op,
    Step,
    Thread,
)
from profiler.trace.framing import NOT_A_TRACE, EventStream
from profiler.trace.memory_ops import NEAREST_UPSAMPLING, memory_op
from profiler.trace.spans import LINE_CATEGORY, is_users_frame, span_kind

_IGNORED, _OP, _OP_WITH_INPUTS, _ANNOTATION, _STEP, _LAUNCH, _DEVICE, _SCOPE = range(8)
_SPAN, _OP_AND_SPAN, _LINE, _UNREAD = range(8, 12)
_CATEGORIES = {
    **dict.fromkeys(["cpu_op", "operator"], _OP),
    **dict.fromkeys(["user_annotation", "nvtx"], _ANNOTATION),
    **dict.fromkeys(["python_function", LINE_CATEGORY], _LINE),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime"], _LAUNCH),
    **dict.fromkeys(["kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"], _DEVICE),
    # These repeat what other events say, or are about the profiler itself.
    **dict.fromkeys(
        ["trace", "overhead", "cuda_sync", "cuda_event", "cuda_profiler_range"], _IGNORED
    ),
    **dict.fromkeys(["gpu_user_annotation", "gpu_annotation", "cpu_instant_event"], _IGNORED),
}
_STARTS_WORK = re.compile("Launch(?!Host)|Memcpy|Memset|(Begin|End)Capture")
_MAX_STRANGERS = 10_000  # A large file of other JSON is refused after this many items.
_NO_ARGS = RawArgs()
_ALLOCATION, _FAILED_ALLOCATION = "[memory]", "[OutOfMemory]"
_CPU, _GPUS = 0, (1, 6)  # These are torch's numbers for the CPU, and for CUDA and ROCm.


class Collector:
    """Keeps the little of each event that is needed, sharing equal values to save memory."""

    def __init__(self) -> None:
        self.events: list[DeviceEvent] = []
        self.launches: list[Launch] = []
        self.ops: list[Op] = []
        self.steps: list[Step] = []
        self.scopes: list[Op] = []
        self.spans: list[Op] = []
        self.lines: list[Op] = []
        self.annotations: list[Op] = []
        self.allocations: list[Allocation] = []
        self.unread = Counter[str]()
        self.damaged = 0
        self.head = self.tail = b""  # These hold the text before and after the events.
        self.truncated = False
        self._kinds: dict[int | str | None, dict[str, tuple[int, str]]] = defaultdict(dict)
        self._inputs: dict[Inputs, Inputs] = {}

    def read(self, chunks: Iterable[bytes]) -> Self:
        """Collects the events in these chunks of a file."""
        stream = EventStream(chunks)
        items, recognised = 0, False
        for batch in stream:
            self._add(batch)
            items += len(batch)
            recognised = recognised or any(raw.ph for raw in batch)
            strangers = stream.damaged - items if recognised else stream.damaged + items
            if strangers > _MAX_STRANGERS:
                raise InputError(f"its list is not one of trace events. {NOT_A_TRACE}")
        self.damaged += stream.damaged
        self.head, self.tail, self.truncated = stream.head, stream.tail, stream.truncated
        return self

    def pack(self) -> bytes:
        """Serialises this for `extend` in another process. Columns pickle faster than records."""
        tables = [
            [list(map(attrgetter(field), records)) for field in kind.__struct_fields__]
            for kind, records in self._tables()
        ]
        return pickle.dumps((tables, self.unread, self.damaged, self.tail, self.truncated))

    def extend(self, packed: bytes) -> None:
        """Adds the next part of the same file."""
        tables, unread, damaged, self.tail, self.truncated = pickle.loads(packed)
        self.unread += unread
        self.damaged += damaged
        for (kind, records), columns in zip(self._tables(), tables, strict=True):
            records.extend(map(kind, *columns))

    def _tables(self) -> list[tuple[type[msgspec.Struct], list[Any]]]:
        return [
            (DeviceEvent, self.events),
            (Launch, self.launches),
            (Op, self.ops),
            (Step, self.steps),
            (Op, self.scopes),
            (Op, self.spans),
            (Op, self.lines),
            (Op, self.annotations),
            (Allocation, self.allocations),
        ]

    def _add(self, batch: list[RawEvent]) -> None:
        """Most of the reading time is spent in this loop, so it calls as little as it can."""
        kinds, add_op = self._kinds, self.ops.append
        pid = tid = None
        thread = _thread(pid, tid)
        for raw in [raw for raw in batch if raw.ph == "X" or raw.ph == "i"]:
            if raw.ph == "i":
                self._add_instant(raw)
                continue
            names = kinds[raw.cat or raw.pid]  # Legacy traces put the category in the pid.
            try:
                kind, name = names[raw.name]
            except KeyError:
                kind, name = names[raw.name] = _kind(raw), raw.name
            if kind == _IGNORED:
                continue
            if kind == _UNREAD:
                self.unread[raw.cat or "no category"] += 1
                continue
            ts, dur = raw.ts, raw.dur
            if ts is None or ts != ts or not (-(10**19) < ts < 10**19 and 0 <= dur < 1e15):
                # On the host, a negative duration marks an op that the profiler cut short.
                self.damaged += kind == _DEVICE or dur >= 0
                continue
            start, duration = round(ts * 1000), round(dur * 1e3)
            args = raw.args or _NO_ARGS
            external_id = args.external_id or args.old_external_id or 0
            if kind == _DEVICE:
                device = raw.pid if args.device is None else args.device
                stream = raw.tid if args.stream is None else args.stream
                self.events.append(
                    DeviceEvent(
                        name,
                        device,
                        stream,
                        start,
                        duration,
                        args.correlation,
                        external_id,
                        raw.pid,
                        args.size,
                    )
                )
                continue
            if raw.tid != tid or raw.pid != pid:
                pid, tid = raw.pid, raw.tid
                thread = _thread(pid, tid)
            end = start + duration
            if kind == _OP:
                add_op(
                    Op(name, thread, start, end, external_id, None, args.sequence, args.hierarchy)
                )
            elif kind == _LAUNCH:
                self.launches.append(
                    Launch(name, thread, start, end, args.correlation, external_id)
                )
            elif kind == _OP_WITH_INPUTS:
                inputs = self._shared_inputs(args)
                add_op(
                    Op(name, thread, start, end, external_id, inputs, args.sequence, args.hierarchy)
                )
            elif kind == _SCOPE:
                self.scopes.append(Op(name, thread, start, end, external_id, None))
            elif kind == _STEP:
                self.steps.append(Step(int(name.partition("#")[2]), start, end, thread))
            elif kind == _LINE:
                self.lines.append(Op(name, thread, start, end, 0, None))
            elif kind in (_SPAN, _OP_AND_SPAN):
                self.spans.append(Op(name, thread, start, end, external_id, None))
                if kind == _OP_AND_SPAN:
                    add_op(Op(name, thread, start, end, external_id, None, args.sequence))
            else:
                self.annotations.append(Op(name, thread, start, end, external_id, None))

    def _add_instant(self, raw: RawEvent) -> None:
        args, ts = raw.args, raw.ts
        if raw.name not in (_ALLOCATION, _FAILED_ALLOCATION) or not (args and args.allocated):
            return
        if ts is None or ts != ts or not -(10**19) < ts < 10**19:
            self.damaged += 1
            return
        self.allocations.append(
            Allocation(
                _thread(raw.pid, raw.tid),
                round(ts * 1000),
                _device(args.device_type, args.device_id),
                args.allocated,
                args.address,
                args.total_allocated,
                args.total_reserved,
                failed=raw.name == _FAILED_ALLOCATION,
            )
        )

    def _shared_inputs(self, args: RawArgs) -> Inputs:
        dims = args.old_dims if args.dims is _NO_ARGS.dims else args.dims
        inputs = Inputs(bytes(dims), bytes(args.types), bytes(args.strides), bytes(args.values))
        return self._inputs.setdefault(inputs, inputs)


def _kind(raw: RawEvent) -> int:
    if raw.pid == "CUDA functions":
        raise InputError(
            "the legacy autograd profiler wrote it, which times ops and not kernels. "
            "Record again with torch.profiler."
        )
    category = "cpu_op" if raw.pid == "CPU functions" else (raw.cat or "").lower()
    kind = _CATEGORIES.get(category, _UNREAD)
    if kind == _LINE and STACK_SCOPE.fullmatch(raw.name):
        return _SCOPE
    if kind == _LINE:
        return kind if category == LINE_CATEGORY or is_users_frame(raw.name) else _IGNORED
    if kind in (_LAUNCH, _ANNOTATION, _OP) and span_kind(raw.name):
        return _OP_AND_SPAN if kind == _OP else _SPAN
    if kind == _LAUNCH:
        return kind if _STARTS_WORK.search(raw.name) else _IGNORED
    if kind in (_OP, _ANNOTATION) and re.fullmatch(r"ProfilerStep#[0-9]{1,18}", raw.name):
        return _STEP
    if kind in (_OP, _ANNOTATION) and SCOPE.fullmatch(raw.name):
        return _SCOPE
    return _OP_WITH_INPUTS if kind == _OP and _needs_inputs(raw.name) else kind


def _needs_inputs(name: str) -> bool:
    is_maths = "conv" in name or MATMUL_OP.fullmatch(name) or NEAREST_UPSAMPLING.fullmatch(name)
    return bool(is_maths or memory_op(name) or name == ACCUMULATE_GRAD)


@lru_cache(maxsize=4096)
def _thread(pid: int | str | None, tid: int | str | None) -> Thread:
    """Returns one key for a thread, which old traces give both as a number and as a string."""
    return f"{pid}/{tid}"


@lru_cache(maxsize=256)
def _device(kind: int | None, index: int | None) -> str:
    return "cpu" if kind == _CPU else f"cuda:{index}" if kind in _GPUS else f"device {index}"
