"""Makes one trace of the files that the profiler exported, and of what was noted beside them."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from profiler.jobs.loops.raw import Steps, TraceNotes, beside_file
from profiler.trace.categories import for_tensorboard
from profiler.trace.spans import LINE_CATEGORY, LIVE_KEY, MEMORY_KEY

_BASE_TIME = re.compile(rb'"baseTimeNanoseconds":\s*(\d+)')
_EVENTS = re.compile(rb'"traceEvents":\s*\[')
_TRACE_NAME = re.compile(rb'("traceName": ")[^"]*/')


def marked_trace(scratch: Path, steps: Steps, pid: int) -> bytes:
    """Returns the trace with its steps, the samples of the user's code and the live facts."""
    # The program's own profiler marks its steps even while it is off, and those are not ours.
    texts = ((scratch / name).read_bytes() for name in steps.traces)
    first, *further = [text.replace(b'"ProfilerStep#', b'"its own step #') for text in texts]
    if not (found := _EVENTS.search(first)):
        return first
    base = _BASE_TIME.search(first)
    base_ns = int(base[1]) if base else 0
    files = (beside_file(scratch / name) for name in steps.traces)
    notes = [msgspec.json.decode(file.read_bytes(), type=TraceNotes) for file in files]
    added = [
        msgspec.json.encode(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread}
            | {"ts": (start - base_ns) / 1e3, "dur": (end - start) / 1e3, "args": {}}
        )
        for category, name, thread, start, end in _marks(steps, notes)
    ]
    added += filter(None, map(_events_of, further))
    if memory := notes[0].memory:
        inputs = [(time - base_ns, address) for time, address in memory.inputs]
        memory = msgspec.structs.replace(memory, inputs=inputs)
    live = msgspec.json.encode({LIVE_KEY: steps.live, MEMORY_KEY: memory})[1:-1] + b",\n"
    # The trace's own path would name the scratch folder.
    head, rest = first[: found.start()], _TRACE_NAME.sub(rb"\1", first[found.end() :])
    return for_tensorboard(b"".join([head, live, found[0], b"\n", b",\n".join(added), b",", rest]))


def _marks(steps: Steps, notes: list[TraceNotes]) -> Iterator[tuple[str, str, int, int, int]]:
    for step in steps.recorded:
        name = f"ProfilerStep#{step.number}"
        yield "user_annotation", name, step.thread_id, step.start_ns, step.end_ns
    for each in notes:
        for time, line in each.lines:
            yield LINE_CATEGORY, line, each.thread_id, time, time


def _events_of(text: bytes) -> bytes:
    """Returns the items of a file's list of events, which is the last list in it."""
    found = _EVENTS.search(text)
    name = text.rfind(b'"traceName"')
    end = text.rfind(b"]", 0, name if found and name > found.end() else None)
    return text[found.end() : end].strip() if found else b""
