"""What the manager and a worker say to each other, one JSON line at a time.

The manager's first message is a `Job`, and the reply is a `Plan` or a `Refusal`.
"""

import msgspec

from profiler.runs.records import Case, Environment, Params


class Request(msgspec.Struct):
    """Each later message. The replies are any number of `Stage`, then an `Outcome`."""

    params: Params
    variant: str
    trace: str = ""  # the name that its trace will have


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


class Outcome(msgspec.Struct, tag=True):
    case: Case
    built: bool = True
    spent: bool = False  # the worker must not measure another case
    trace: bytes = b""


Reply = Plan | Refusal | Stage | Outcome
