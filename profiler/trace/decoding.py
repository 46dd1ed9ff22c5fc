"""Decodes JSON text into raw events, and repairs the known faults of PyTorch's trace writer."""

import re
from decimal import Decimal

import msgspec

_ABSENT = msgspec.Raw(b"null")


class RawArgs(msgspec.Struct, gc=False):
    """The arguments of an event that fuseprof uses."""

    correlation: int | None = None
    device: int | str | None = None
    stream: int | str | None = None
    size: int | None = msgspec.field(default=None, name="bytes")
    external_id: int | None = msgspec.field(default=None, name="External id")
    old_external_id: int | None = msgspec.field(default=None, name="external id")
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    hierarchy: str | None = msgspec.field(default=None, name="Module Hierarchy")
    dims: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    old_dims: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    strides: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Strides")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    allocated: int | None = msgspec.field(default=None, name="Bytes")
    address: int | None = msgspec.field(default=None, name="Addr")
    total_allocated: int | None = msgspec.field(default=None, name="Total Allocated")
    total_reserved: int | None = msgspec.field(default=None, name="Total Reserved")
    device_type: int | None = msgspec.field(default=None, name="Device Type")
    device_id: int | None = msgspec.field(default=None, name="Device Id")


class RawEvent(msgspec.Struct, gc=False):
    """An event as the file has it."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float = -1
    args: RawArgs | None = None


class _ExactEvent(RawEvent, gc=False):
    ts: Decimal | None = None  # type: ignore[assignment]


# A float holds nanoseconds up to 2⁴³ µs. Today's traces count from a base that keeps them below
# that; older ones count from 1970, and take the slower way.
_FLOAT_HOLDS_NS = 2**43
_TIMESTAMP = re.compile(rb'"ts"\s*:\s*"?([1-9][0-9]{0,20})')
_decode_fast = msgspec.json.Decoder(list[RawEvent], strict=False).decode
_decode_exact = msgspec.json.Decoder(list[_ExactEvent], strict=False).decode

_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_ESCAPE = re.compile(
    rb'\\(["\\/bfnrt]|u(?:[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?![dD][89a-fA-F])[0-9a-fA-F]{4}))?'
)
_NOT_A_NUMBER = re.compile(rb'": *-?(?:inf|Infinity|nan|NaN|N/A)(?= *[,}])')
# A Kineto name runs to the `"pid"` key, whatever quotes or final backslash it holds.
_NAME = re.compile(rb'(?<="name": ").*?(?=", +"pid")')


def decode_events(text: bytes) -> list[RawEvent] | None:
    """Decodes comma-separated events. Returns None if the text is anything else."""
    events = _attempt(text)
    return _attempt(mend(text)) if events is None else events


def decode_event(text: bytes) -> list[RawEvent] | None:
    """Decodes one event, even if it has bare quotes in its name or values of odd types."""
    if events := decode_events(text):
        return events
    text = _NAME.sub(lambda name: name[0].replace(b"\\", b"/").replace(b'"', b"'"), mend(text), 1)
    try:
        fields = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return None
    args = fields.get("args")
    if isinstance(args, dict):
        fields["args"] = {
            key: value for key, value in args.items() if _fits({"args": {key: value}})
        }
    fields = {key: value for key, value in fields.items() if _fits({key: value})}
    return _attempt(msgspec.json.encode(fields))


def _fits(fields: dict[str, object]) -> bool:
    return _attempt(msgspec.json.encode(fields)) is not None


def mend(text: bytes) -> bytes:
    """Repairs stray bytes, control characters, Windows paths and numbers that JSON lacks."""
    text = text.decode(errors="replace").encode().translate(_CONTROLS_TO_SPACES)
    text = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else rb"\\", text)
    return _NOT_A_NUMBER.sub(b'": null', text)


def _attempt(text: bytes) -> list[RawEvent] | None:
    first, array = _TIMESTAMP.search(text), b"[%b]" % text
    try:
        if first and int(first[1]) >= _FLOAT_HOLDS_NS:
            return list(_decode_exact(array))
        return _decode_fast(array)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
