"""Tells what kind of file a path holds, and turns a file's bytes into text."""

import json
import os
import re
import zlib
from enum import Enum, auto
from pathlib import Path

from profiler.errors import InputError

_HEAD_BYTES = 1 << 17
_TABLE_SUFFIXES = (".csv", ".tsv", ".md", ".markdown")


class FileKind(Enum):
    """What a file seems to hold, judging by its first bytes."""

    RUN = auto()
    TRACE = auto()
    OTHER_JSON = auto()  # It has no mark of a run or a trace. Reading it as a trace says why not.
    ARCHIVE = auto()  # A zip file or a spreadsheet.
    TEXT = auto()


def text_encoding(head: bytes) -> str:
    """Returns the Unicode encoding of a file that begins with these bytes."""
    return json.detect_encoding(head)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes a file that an editor or a shell may have saved as UTF-16, or with a BOM."""
    return data.decode(text_encoding(data), errors)


def is_gzip(head: bytes) -> bool:
    """Returns whether a file that begins with these bytes is gzipped, whatever its name."""
    return head.startswith(b"\x1f\x8b")


def kind_of_content(head: bytes) -> FileKind:
    """Classifies a file by its first bytes, after any unpacking."""
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return FileKind.ARCHIVE
    text = decode_text(head[:_HEAD_BYTES], errors="replace").lstrip()
    if not re.match(r'\{\s*"|\[\s*\{', text):
        return FileKind.TEXT
    # The first of these keys decides, since a trace may carry any other key in its metadata.
    key = re.search(r'"(?:(format_version|cases)|traceEvents|deviceProperties|ph)"\s*:', text)
    if not key:
        return FileKind.OTHER_JSON
    return FileKind.RUN if key[1] else FileKind.TRACE


def kind_of_file(path: Path) -> FileKind:
    """Classifies a file by its content. Only a trace may be gzipped."""
    head = read_head(path, _HEAD_BYTES)
    if not is_gzip(head):
        kind = kind_of_content(head)
        named_as_table = path.suffix.lower() in _TABLE_SUFFIXES
        return FileKind.TEXT if named_as_table and kind != FileKind.ARCHIVE else kind
    try:
        kind = kind_of_content(zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES))
    except zlib.error:
        return FileKind.OTHER_JSON
    return kind if kind == FileKind.TRACE else FileKind.OTHER_JSON


def read_head(path: Path, max_bytes: int) -> bytes:
    """Reads the start of a file, or raises InputError."""
    try:
        with path.open("rb") as file:
            return file.read(max_bytes)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def shown_path(path: Path) -> str:
    """Returns a path as text that can be printed and stored, even if it is not UTF-8."""
    return os.fsencode(path).decode(errors="replace")
