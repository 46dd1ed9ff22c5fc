"""Finds the events in a stream of chunks, without holding the file in memory.

The fast way cuts the buffer at its last `}, {` and decodes all before it at once. A cut inside a
string or a nested value cannot give valid JSON, so a wrong guess always shows. Then, and at the
end of the file, a scanner walks the brackets and takes one event at a time.
"""

import re
from collections.abc import Iterable, Iterator

from profiler.errors import InputError
from profiler.files import FileKind, kind_of_content
from profiler.trace.decoding import RawEvent, decode_event, decode_events

_MAX_PIECE_BYTES = 64 * 10**6
_MAX_DEPTH = 100
_SEPARATORS = b", \t\r\n"

_BARE_ARRAY = re.compile(rb"\s*\[")
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_EVENT_START = re.compile(rb'\{\s*"ph"\s*:')
# A string ends with its line, so that an odd quote spoils one line and not the rest of the file.
_STRING_OR_BRACKET = rb'"(?:[^"\\\n]++|\\.?)*+"?|[][{}]'
# Kineto does not escape a name, so that runs to the "pid" key, whatever lines and quotes it holds.
_NAME_UP_TO = rb'"cat": "\w*", "name": "(?:[^"]++|"(?!ph"\s*:|, +"pid"))*+(?:%b)|'
_TOKEN = re.compile(_NAME_UP_TO % rb'", +"pid"' + _STRING_OR_BRACKET)
_TOKEN_OR_CUT_NAME = re.compile(_NAME_UP_TO % rb'", +"pid"|\Z' + _STRING_OR_BRACKET)

NOT_A_TRACE = "Give a file that torch.profiler's export_chrome_trace wrote."


class EventStream:
    """Iterates over batches of events. The attributes are final once it is exhausted."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self.head = self.tail = b""  # These hold the text before and after the events.
        self._closed = False
        self.damaged = 0

    @property
    def truncated(self) -> bool:
        """Whether the file ended before its list of events did."""
        return not self._closed

    def __iter__(self) -> Iterator[list[RawEvent]]:
        buffer = self._read_head()
        more = True
        while more and not self._closed:
            buffer, more = self._grow(buffer.lstrip(_SEPARATORS))
            buffer = buffer.lstrip(_SEPARATORS)
            cut = last_boundary(buffer)
            events = decode_events(buffer[:cut]) if cut else None
            if events is not None:
                yield events
                buffer = buffer[cut:]
            if events is None or not more:
                events, buffer = self._scan(buffer, more)
                yield events
            if len(buffer) > _MAX_PIECE_BYTES:
                raise InputError(
                    f"one event is over {_MAX_PIECE_BYTES / 1e6:g} MB long. {NOT_A_TRACE}"
                )
        if self._closed:
            self._read_tail(buffer)

    def _grow(self, buffer: bytes) -> tuple[bytes, bool]:
        """At least double the buffer, which keeps repeated scans of one long event linear."""
        pieces, wanted = [buffer], max(len(buffer), 1)
        for chunk in self._chunks:
            pieces.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                return b"".join(pieces), True
        return b"".join(pieces), False

    def _read_head(self) -> bytes:
        buffer, more = b"", True
        while more and len(buffer) <= _MAX_PIECE_BYTES:
            buffer, more = self._grow(buffer)
            if start := _BARE_ARRAY.match(buffer) or _EVENTS_KEY.search(buffer):
                self.head = buffer[: start.start()]
                return buffer[start.end() :]
        if not more and not buffer.strip():
            raise InputError("the file is empty. Export the trace again.")
        if kind_of_content(buffer) == FileKind.RUN:
            raise InputError("fuseprof wrote it. Print a run with `fuseprof show`.")
        raise InputError(f'it has no "traceEvents" list, so it is not a trace. {NOT_A_TRACE}')

    def _read_tail(self, buffer: bytes) -> None:
        more = True
        while more and len(buffer) <= _MAX_PIECE_BYTES:
            buffer, more = self._grow(buffer)
        if more or re.search(rb'"ph"\s*:', buffer):
            raise InputError(
                "more data follows its list of events: it is damaged, or several traces were "
                "joined. Give each trace as its own file."
            )
        self.tail = buffer

    def _scan(self, buffer: bytes, more: bool) -> tuple[list[RawEvent], bytes]:
        """Returns the whole events in `buffer`, and what is left. `more` says that more follows."""
        events: list[RawEvent] = []
        depth = start = done = 0
        for token in (_TOKEN_OR_CUT_NAME if more else _TOKEN).finditer(buffer):
            mark, at = buffer[token.start()], token.start()
            if mark in b"{[":
                if depth == 0 or _EVENT_START.match(buffer, at):
                    self.damaged += bool(buffer[done:at].strip(_SEPARATORS))
                    depth, start, done = 0, at, at
                depth += 1
                if depth > _MAX_DEPTH:
                    raise InputError(f"it is nested over {_MAX_DEPTH} levels deep. {NOT_A_TRACE}")
            elif mark in b"}]" and depth:
                depth -= 1
                if depth == 0:
                    done = token.end()
                    event = decode_event(buffer[start:done])
                    self.damaged += event is None
                    events += event or []
            elif mark in b"]":
                self._closed = True
                self.damaged += bool(buffer[done:at].strip(_SEPARATORS))
                return events, buffer[token.end() :]
        return events, buffer[done:]


def last_boundary(buffer: bytes) -> int:
    """Returns where the last event that another one follows seems to end, or else 0."""
    ends = [found.start() + 1 for found in _BETWEEN_EVENTS.finditer(buffer, len(buffer) - 8192)]
    return ends[-1] if ends else 0
