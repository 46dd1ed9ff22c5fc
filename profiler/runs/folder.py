"""The run folder: run.json, the gzipped traces, and the worker's log."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

import msgspec

from profiler.errors import InputError
from profiler.files import decode_text
from profiler.runs.command_line import shareable_note
from profiler.runs.records import Run
from profiler.version import FORMAT_VERSION

RUNS = Path("traces")
RUN_FILE = "run.json"
LOG_FILE = "worker.log"
MAX_PLUGIN_TRACES = 32  # torch-tb-profiler needs about 100 MB for each trace that it opens.
CASE_TRACE = re.compile(r"\d{3,}-[\w-]*(\.pt)?\.trace\.json\.gz")  # `trace_name` gives these.
_PARTIAL = "writing.partial"
_RESUME = "Free some space, then use --resume."


def create_folder(out: Path | None, scenario: str) -> Path:
    """Claims `out`, or else a new folder under traces/, by creating the log in it."""
    stem = f"{_file_safe(scenario)}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        folder = out or RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                if out and is_abandoned(folder):
                    break
                if not any(folder.iterdir()):
                    (folder / LOG_FILE).touch(exist_ok=False)
                    break
        except OSError as error:
            cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"Cannot write a run to {folder}: {cause}. Give another folder with --out."
            ) from None
        if out:
            raise InputError(f"{out} is already in use. Give --out a new or empty folder.")
    return folder


def is_abandoned(folder: Path) -> bool:
    """Returns whether a run claimed this folder, and was killed before it stored anything."""
    names = {file.name for file in folder.iterdir()} - {_PARTIAL}
    return names == {LOG_FILE} and not is_being_measured(folder)


def is_being_measured(folder: Path) -> bool:
    """Returns whether a run holds the folder's lock."""
    with suppress(OSError), _try_lock(folder, shared=True) as free:
        return not free
    return False


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keeps other writers out. The system drops the lock when its holder dies."""
    for _ in range(5):  # A reader that looks at the lock holds it for a moment.
        with _try_lock(folder, shared=False) as locked:
            if locked:
                yield
                return
        time.sleep(0.02)
    raise InputError(f"{folder} is still being measured. Wait for that, or stop it.")


@contextmanager
def _try_lock(folder: Path, shared: bool) -> Iterator[bool]:
    handle = os.open(folder, os.O_RDONLY)  # This fails on Windows, which only ever reads runs.
    import fcntl

    locked = True
    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        locked = False
    except OSError:
        pass  # Some network file systems have no locks.
    try:
        yield locked
    finally:
        os.close(handle)


def tidy_folder(folder: Path, *, keep_run: bool, keep_folder: bool) -> None:
    """Removes a half-written file and an empty log, and the run itself unless it is to be kept."""
    log = folder / LOG_FILE
    with suppress(OSError):
        (folder / _PARTIAL).unlink(missing_ok=True)
        if not keep_run or not log.stat().st_size:
            log.unlink()
        if not keep_run:
            (folder / RUN_FILE).unlink(missing_ok=True)
            if not keep_folder:
                folder.rmdir()


def trace_name(index: int, variant: str, cases: int) -> str:
    """Returns the file name for a case's trace.

    torch-tb-profiler opens every `.pt.trace` file at once, each in a process of its own, so the
    traces of a large run are named without the `.pt`.
    """
    listed = ".pt" if cases <= MAX_PLUGIN_TRACES else ""
    return f"{index + 1:03}-{_file_safe(variant)}{listed}.trace.json.gz"


def save_run(folder: Path, run: Run, way_out: str = _RESUME) -> None:
    """Replaces run.json in one step."""
    content = msgspec.json.format(msgspec.json.encode(run), indent=1) + b"\n"
    save_file(folder, RUN_FILE, content, way_out)


def write_whole(file: Path, content: bytes, partial: Path) -> None:
    """Replaces the file in one step, so that a reader or a crash never meets half of it."""
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def replace_file(file: Path, content: bytes) -> None:
    """Writes a file of the user's, through any link. If that fails, the old one stays whole."""
    file = file.resolve()
    write_whole(file, content, file.with_name(f".fuseprof-{os.getpid()}.partial"))


def save_file(folder: Path, name: str, content: bytes, way_out: str = _RESUME) -> None:
    """Writes one file of a run, or raises InputError."""
    try:
        write_whole(folder / name, content, folder / _PARTIAL)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. {way_out}") from None


def find_run(path: Path | None) -> Path:
    """Returns the run.json that `path` means: itself, the one in it, or the latest under it."""
    if path and not path.is_dir():
        return path
    for folder in [path] if path else [RUNS, RUNS / "samples"]:
        if (folder / RUN_FILE).is_file():
            return folder / RUN_FILE
        if runs := [file for file in folder.glob(f"*/{RUN_FILE}") if file.is_file()]:
            return max(runs, key=lambda file: (file.stat().st_mtime_ns, file))
    raise InputError(
        f"There is no run in {path or RUNS}. Name a run folder, or make one with "
        "`fuseprof scenario conv_add_relu`."
    )


class _Versioned(msgspec.Struct):
    format_version: int


def load_run(file: Path) -> Run:
    """Reads a run.json of any released format version, or raises InputError."""
    try:
        text = decode_text(file.read_bytes())
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}, and this fuseprof reads up to "
                f"{FORMAT_VERSION}. Upgrade fuseprof."
            )
        run = msgspec.json.decode(text, type=Run)
        if run.is_loop:
            run.notes[:1] = map(shareable_note, run.notes[:1])
        return run
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Name a run folder.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a run ({error}). Name a run folder; for a trace, use `fuseprof trace`."
        ) from None


def _file_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
