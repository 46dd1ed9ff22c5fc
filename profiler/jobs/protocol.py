"""The messages between the manager and a worker, each sent as one line of JSON.

The manager first sends a `Job`, and the worker replies with `Ready` or `StartupError`. The manager
then sends one `CaseRequest` at a time. The replies to each are any number of `Progress` messages,
followed by one `CaseResult`.
"""

import msgspec

from profiler.runs.records import Case, Environment, Params
from profiler.runs.tuning import Try


class CaseRequest(msgspec.Struct):
    """Asks a worker to measure one case."""

    params: Params
    variant: str
    trace_name: str = ""
    emitted_name: str = ""  # A tuned variant's Python file gets this name.
    # If a candidate killed the previous worker, these say how far tuning had come.
    earlier_tries: list[Try] = []
    tuning_elapsed_s: float = 0
    # A repeat only times the case. Each round of repeats gets fresh processes.
    repeat: int = 0
    plan: str | None = None  # A tuned case is repeated by applying its plan's JSON.


class Ready(msgspec.Struct, tag=True):
    """A worker has loaded the scenario. It reports its environment and the job's cases."""

    environment: Environment
    device_uuid: str | None
    source_sha256: str
    baseline: str
    notes: list[str]
    cases: list[CaseRequest]


class StartupError(msgspec.Struct, tag=True):
    """A worker cannot run the job. The message is for the user."""

    message: str


class Progress(msgspec.Struct, tag=True):
    """A worker has begun another stage of a case."""

    stage: str
    # While a tuning candidate runs, this limit replaces the case's time-out.
    time_limit_s: float | None = None
    # This is set only while tuning, and holds the latest try. With a time limit, it is running.
    tries: list[Try] | None = None


class CaseResult(msgspec.Struct, tag=True):
    """A case has ended, whether it was measured, skipped or failed."""

    case: Case
    built: bool = True  # The workload could be built, so the job itself is not at fault.
    needs_restart: bool = False  # The worker must not measure another case.
    files: dict[str, bytes] = {}  # These go into the run folder.


Reply = Ready | StartupError | Progress | CaseResult
