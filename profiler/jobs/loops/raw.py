"""What a loop's processes leave in the scratch folder. Each one's files begin with its key."""

from pathlib import Path
from statistics import median, quantiles
from typing import Self

import msgspec

from profiler.jobs.loops import markers
from profiler.runs.folder import write_whole
from profiler.runs.records import Environment
from profiler.runs.tuning import ScriptTuning
from profiler.trace.events import LiveFacts, MemoryFacts

_MIN_FOR_QUARTILES = 5


class Timing(msgspec.Struct):
    """The statistics of some steps' times."""

    median_us: float
    iqr_us: float | None
    samples: int

    @classmethod
    def of(cls, times_us: list[float]) -> Self | None:
        """Sums up these times, if there are any."""
        if len(times_us) < _MIN_FOR_QUARTILES:
            return cls(median(times_us), None, len(times_us)) if times_us else None
        first, middle, third = quantiles(times_us, method="inclusive")
        return cls(middle, third - first, len(times_us))


class RecordedStep(msgspec.Struct):
    """One step in a trace. Its times count from 1970, as the profiler's own clock does."""

    number: int
    start_ns: int
    end_ns: int
    thread_id: int


class Steps(msgspec.Struct):
    """The steps of one kind: the usual ones, or the costly ones that come round."""

    timing: Timing | None = None  # This is with no profiler.
    live: LiveFacts = LiveFacts()
    traces: list[str] = []  # These name files in the scratch folder. See `beside_file` too.
    recorded: list[RecordedStep] = []


class TraceNotes(msgspec.Struct):
    """What is noted beside one trace."""

    thread_id: int
    lines: list[tuple[int, str]]  # Each is a time, and a place in the user's code.
    memory: MemoryFacts | None


class RawRecording(msgspec.Struct, kw_only=True):
    """What one process measured. It stays small, so that it can be saved when a trace cannot."""

    key: str
    pid: int
    started_ns: int
    rank: int | None = None
    scratch_name: str = ""  # A rank under another command has another, and its pid means nothing.
    environment: Environment
    device_uuid: str | None = None
    step_is: str  # This sentence says what a step is.
    priority: int = 0  # Of several processes, those with the highest are the ones to report.
    is_inference: bool = False
    per_call: bool = False  # The steps came on several threads, so each was measured alone.
    steps_seen: int = 0
    is_exiting: bool = False  # The process ended before it had been measured in full.
    settled: bool = True
    usual: Steps = msgspec.field(default_factory=Steps)
    costly: Steps | None = None
    period: int | None = None  # A costly step comes once in this many.
    warnings: list[str] = []


def beside_file(trace: Path) -> Path:
    """Returns the file that holds a trace's `TraceNotes`."""
    return trace.with_suffix(".beside")


def save_raw(scratch: Path, raw: RawRecording) -> None:
    """Replaces the process's file in one step, since it may be killed at any time."""
    file, content = scratch / f"{raw.key}.raw", msgspec.json.encode(raw)
    try:
        write_whole(file, content, file.with_suffix(".partial"))
    except OSError:
        (scratch / markers.RESERVE).unlink(missing_ok=True)
        write_whole(file, content, file.with_suffix(".partial"))


def save_tuning(scratch: Path, key: str, record: ScriptTuning, plan: bytes | None) -> None:
    """Replaces what a process has to say about --tune or --plan, and the plan that it found."""
    file = scratch / f"{key}.tuning"
    write_whole(file, msgspec.msgpack.encode((record, plan)), file.with_suffix(".saving"))


def load_tuning(scratch: Path, key: str) -> tuple[ScriptTuning, bytes | None] | None:
    """Returns what `save_tuning` was last given, if anything."""
    if not (file := scratch / f"{key}.tuning").exists():
        return None
    return msgspec.msgpack.decode(file.read_bytes(), type=tuple[ScriptTuning, bytes | None])


def load_raws(scratch: Path) -> list[RawRecording]:
    """Reads every process's file, in the order of the ranks and then of their first steps."""
    raws = [msgspec.json.decode(it.read_bytes(), type=RawRecording) for it in scratch.glob("*.raw")]
    return sorted(raws, key=lambda raw: (raw.rank or 0, raw.started_ns))
