"""A trace file as a stream of UTF-8 chunks, whatever its packing or encoding."""

import codecs
import gzip
import zlib
from collections.abc import Generator, Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path

from profiler.errors import InputError
from profiler.files import is_gzip, text_encoding

CHUNK_BYTES = 1 << 17
DEFAULT_MAX_BYTES = 32 * 10**9

# Real traces pack 10 to 40 times. Far beyond that, a file is refused early rather than at the
# size limit, which takes minutes to reach.
_MAX_RATIO = 200
_RATIO_APPLIES_FROM = 256 * 10**6


def read_chunks(path: Path, max_bytes: int | None = None) -> Generator[bytes, None, None]:
    """Yields the file's unpacked text as UTF-8. `max_bytes` replaces both default limits."""
    try:
        with path.open("rb") as file:
            yield from _as_utf8(_unpacked(file, max_bytes))
    except EOFError:
        raise InputError(
            "the gzip data is cut off. Copy the file again, or save what is there with "
            "`gzip -dc FILE > part.json` and read that."
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"the gzip data is corrupt ({error}). Copy the file again.") from None
    except IsADirectoryError:
        raise InputError(
            "it holds no .json or .json.gz file. Name a trace or its folder."
        ) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}. Check the path.") from None


def _unpacked(file: BufferedReader, max_bytes: int | None) -> Iterator[bytes]:
    packed = is_gzip(file.peek(2))
    stream = gzip.GzipFile(fileobj=file) if packed else file
    watch_ratio = packed and max_bytes is None and file.seekable()
    limit = max_bytes or DEFAULT_MAX_BYTES
    size = 0
    while chunk := stream.read(CHUNK_BYTES):
        size += len(chunk)
        if size > limit:
            raise InputError(
                f"its data passes the limit of {limit / 1e6:g} MB. Raise it with --max-size."
            )
        if watch_ratio and size > max(_RATIO_APPLIES_FROM, _MAX_RATIO * file.tell()):
            raise InputError(
                f"it unpacks past the limit of {_MAX_RATIO} times its size, far more than a "
                "real trace does. To read it anyway, give a limit with --max-size."
            )
        yield chunk


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    for text in codecs.iterdecode(chain([first], chunks), text_encoding(first), "replace"):
        yield text.encode()
