"""Reads a trace file into a linked `Trace`."""

import json
import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from profiler.errors import InputError
from profiler.trace.card_names import with_model_name
from profiler.trace.collector import Collector
from profiler.trace.decoding import mend
from profiler.trace.events import Card, DeviceEvent, LiveFacts, MemoryFacts, Trace
from profiler.trace.framing import NOT_A_TRACE
from profiler.trace.linking import link
from profiler.trace.ranks import separate_devices
from profiler.trace.shards import read_shards
from profiler.trace.source import read_chunks
from profiler.trace.spans import LIVE_KEY, MEMORY_KEY, SpanKind, span_kind

_Facts = TypeVar("_Facts", LiveFacts, MemoryFacts)


def read_trace(path: Path, max_bytes: int | None = None, processes: int = 1) -> Trace:
    """Reads a plain or gzipped trace. A large plain file is read by this many processes."""
    found = read_shards(path, max_bytes, processes) if processes > 1 else None
    return _assemble(found) if found else parse_trace(read_chunks(path, max_bytes))


def parse_trace(chunks: Iterable[bytes]) -> Trace:
    """Reads a trace from chunks of UTF-8 text."""
    return _assemble(Collector().read(chunks))


def _assemble(found: Collector) -> Trace:
    ranges = found.annotations or any(span_kind(it.name) != SpanKind.SYNC for it in found.spans)
    if not (found.events or found.launches or found.ops or found.steps or ranges):
        if found.truncated:
            raise InputError("it ends before its first whole event. Export the trace again.")
        raise InputError(f"it holds no PyTorch ops or kernels. {NOT_A_TRACE}")

    by_start = attrgetter("start")
    # Of two ops that start together, the outer one must come first.
    if len(set(map(by_start, found.ops))) < len(found.ops):
        found.ops.sort(key=lambda op: (-op.end, op.external_id))
    metadata = mend(found.head + found.tail).decode()
    events = _timed(found.events)
    trace = Trace(
        events=sorted(events, key=by_start),
        launches=sorted(found.launches, key=by_start),
        ops=sorted(found.ops, key=by_start),
        steps=sorted(found.steps, key=by_start),
        cards=_cards(_value(metadata, "deviceProperties"), events),
        rank=_rank(_value(metadata, "distributedInfo")),
        uses_device=bool(found.events or found.launches)
        or any(op.name.startswith(("aten::cudnn_", "aten::miopen_")) for op in found.ops),
        truncated=found.truncated,
        damaged=found.damaged,
        untimed=len(found.events) - len(events),
        scopes=sorted(found.scopes, key=lambda scope: (scope.start, -scope.end)),
        spans=sorted(found.spans, key=by_start),
        lines=sorted(found.lines, key=by_start),
        live=_facts(_value(metadata, LIVE_KEY), LiveFacts),
        annotations=sorted(found.annotations, key=by_start),
        unread=dict(found.unread.most_common()),
        allocations=sorted(found.allocations, key=by_start),
        memory_facts=_facts(_value(metadata, MEMORY_KEY), MemoryFacts),
    )
    separate_devices(trace)
    link(trace)
    return trace


def _timed(events: list[DeviceEvent]) -> list[DeviceEvent]:
    """Leaves out events for which CUPTI had no time. Old traces round a short one down to 0."""
    if all(event.duration for event in events):
        return events
    rounded = not any(event.duration % 1000 for event in events)
    return [
        event
        for event in events
        if event.duration
        or event.correlation is None  # CUPTI did not record it.
        or (event.start and (rounded or event.name.startswith("Mem")))
    ]


def _value(text: str, key: str) -> Any:
    """Returns the value of a key in JSON text that need not be whole, or None."""
    match = re.search(rf'"{key}"\s*:\s*', text)
    try:
        return json.JSONDecoder().raw_decode(text, match.end())[0] if match else None
    except (ValueError, RecursionError):
        return None


def _cards(properties: Any, events: list[DeviceEvent]) -> dict[int | str | None, Card]:
    try:
        listed = [with_model_name(card) for card in msgspec.convert(properties, list[Card])]
    except msgspec.ValidationError:
        return {}
    # ROCm numbers an event's device among all agents, CPUs included, and so not as it lists the
    # cards. Where every card is of one model, the number does not matter.
    alike = len({(card.name, card.num_sms) for card in listed}) == 1
    unlisted = dict.fromkeys({event.device for event in events}, listed[0]) if alike else {}
    return unlisted | {card.id: card for card in listed}


def _facts(value: Any, kind: type[_Facts]) -> _Facts | None:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def _rank(info: Any) -> int | None:
    rank = info.get("rank") if isinstance(info, dict) else None
    return rank if isinstance(rank, int) else None
