"""The options of the commands that read a trace."""

import re
from dataclasses import dataclass
from typing import Annotated

import typer

from profiler.cli.output import RangeName
from profiler.errors import InputError
from profiler.explain.explanation import Query
from profiler.explain.ops.peaks import Peaks

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


@dataclass
class Reading:
    """The options that say which part of a trace to read, and what to compare it with."""

    steps: Annotated[
        str, typer.Option(metavar="N[-M],…", help="Only these profiler steps.", show_default=False)
    ] = ""
    range_name: RangeName = ""
    peak_tflops: Annotated[
        float | None, typer.Option(help="The card's peak TFLOP/s in the convolutions' dtype.")
    ] = None
    peak_gbps: Annotated[
        float | None, typer.Option(help="The card's peak memory bandwidth, in GB/s.")
    ] = None
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most that a file may unpack to. [default: 32GB, and 200 times its size]",
        ),
    ] = None

    def query(self) -> Query:
        """Checks the options, and returns them as a query."""
        for flag, peak in (("--peak-tflops", self.peak_tflops), ("--peak-gbps", self.peak_gbps)):
            if peak is not None and not 1e-6 < peak < 1e12:
                raise InputError(f"{flag} must be a rate above 0, not {peak:g}.")
        return Query(
            steps=tuple(_parse_steps(self.steps)),
            range_name=self.range_name,
            peaks=Peaks(self.peak_gbps, self.peak_tflops),
            max_bytes=None if self.max_size is None else _parse_size(self.max_size),
        )


def _parse_steps(text: str) -> list[range]:
    steps = []
    for part in text.split(",") if text else []:
        found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", part)
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
        if not numbers:
            raise InputError(f"--steps takes numbers and ranges, such as 3,5-7, not {text!r}.")
        steps.append(numbers)
    return steps


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([kmgt]?)b?", text.lower())
    size = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if not size:
        raise InputError(f"--max-size takes a size, such as 500MB or 64GB, not {text!r}.")
    return size
