"""Standard output and error that outlast their reader, so that the exit status stays true."""

import io
import sys
from typing import Any, TextIO


class _Descriptor(io.FileIO):
    """Drops its output once a write has failed. Only a closed pipe fails in silence."""

    failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.failed else super().write(data)
        except BrokenPipeError:  # A reader such as `head` has seen enough.
            return len(data)
        except OSError as error:
            self.failed = True
            raise OSError(error.errno, error.strerror, "Cannot write the output") from None


def forgiving(stream: TextIO) -> TextIO:
    """Returns a standard stream that ignores a closed pipe, and a console that lacks µ or ×."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")
        # A Windows console is no ordinary file.
        if stream in (sys.__stdout__, sys.__stderr__) and not stream.isatty():
            raw = io.BufferedWriter(_Descriptor(stream.fileno(), "w", closefd=False))
            return io.TextIOWrapper(raw, stream.encoding, "replace", line_buffering=True)
    return stream
