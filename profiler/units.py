"""Formats figures as short text. A figure that is unknown becomes a dash."""

import re
from collections.abc import Mapping, Sequence

UNKNOWN = "–"


def number(value: float | None) -> str:
    """Formats three significant digits, or all the digits before the point."""
    if value is None:
        return UNKNOWN
    if value < 0:
        return f"-{number(-value)}"
    if value >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 0.001 else f"{value:.1e}"


def count(value: float | None) -> str:
    """Formats a count, which is fractional if calls differed."""
    return f"{value:,}" if isinstance(value, int) else number(value)


def plural(value: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 thread" or "2 threads"."""
    return f"{value} {noun}" if value == 1 else f"{value} {noun}s"


def duration(micros: float | None) -> str:
    """Formats microseconds as µs, ms or s."""
    return _scaled(micros, ["µs", "ms", "s"])


def rough_time(seconds: float) -> str:
    """Formats a waiting time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(bytes_: float | None) -> str:
    """Formats bytes in decimal units."""
    return _scaled(bytes_, ["B", "kB", "MB", "GB", "TB"])


def percent(share: float | None) -> str:
    """Formats a share, with one decimal if it is under 10%."""
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def bar(share: float, width: int = 12) -> str:
    """Draws a share as a bar of block characters."""
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def shape(sizes: Sequence[int]) -> str:
    """Formats a shape as 16×8×244×244."""
    return "×".join(map(str, sizes))


def assignments(params: Mapping[str, object]) -> str:
    """Formats parameters as `name=value`, separated by spaces."""
    return " ".join(f"{name}={value}" for name, value in params.items())


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot move the cursor or break a row."""
    return re.sub(
        "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]",
        lambda found: ascii(found[0])[1:-1],
        text,
    )


def _scaled(value: float | None, units: list[str]) -> str:
    if value is None:
        return UNKNOWN
    while abs(value) >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{number(value)} {units[0]}"
