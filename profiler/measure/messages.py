"""What the manager and a worker say to each other, one JSON line at a time.

The manager's first message is a `Job`, and the reply is a `Plan` or a `Refusal`.
"""

import msgspec

from profiler.runs.records import Case, Environment, Params
from profiler.runs.tuning import Try


class Request(msgspec.Struct):
    """Each later message. The replies are any number of `Stage`, then an `Outcome`."""

    params: Params
    variant: str
    trace: str = ""  # the name that its trace will have
    fix: str = ""  # and a tuned variant's Python file
    # How far tuning had come when a candidate killed the last worker
    tries: list[Try] = []
    tuning_seconds: float = 0


class Plan(msgspec.Struct, tag=True):
    environment: Environment
    device_uuid: str | None
    source_sha256: str
    baseline: str
    notes: list[str]
    cases: list[Request]


class Refusal(msgspec.Struct, tag=True):
    message: str


class Stage(msgspec.Struct, tag=True):
    name: str
    limit: float | None = None  # seconds, for a candidate that tuning can do without
    tries: list[Try] | None = None  # while tuning, the latest one; under a limit, it is in hand


class Outcome(msgspec.Struct, tag=True):
    case: Case
    built: bool = True
    spent: bool = False  # the worker must not measure another case
    files: dict[str, bytes] = {}  # for the run folder


Reply = Plan | Refusal | Stage | Outcome
