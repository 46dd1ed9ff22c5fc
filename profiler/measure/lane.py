"""A device's worker process, replaced when it dies, hangs or says that it is spent."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.measure.connection import Connection, WorkerDied
from profiler.measure.messages import Outcome, Plan, Refusal, Request, Stage
from profiler.runs.records import Case, Job
from profiler.runs.tuning import Try

OnStage = Callable[[str], None]

_LEAST_TIME_TO_START = 600


class Lane(Protocol):
    """Measures one case at a time. InputError means that it can measure no more."""

    name: str

    def start(self) -> Plan: ...
    def measure(self, request: Request, on_stage: OnStage) -> Outcome: ...
    def close(self) -> None: ...


class LocalLane:
    def __init__(self, job: Job, log: Path, timeout: float) -> None:
        self.name = job.settings.device
        self._job, self._log, self._timeout = job, log, timeout
        self._connection: Connection | None = None
        self._plan: Plan | None = None
        self._closed = False

    def start(self) -> Plan:
        connection = self._connection = Connection(self._log)
        if self._closed:  # by another thread, a moment ago
            connection.kill()
        connection.send(self._job)
        try:
            seconds = max(self._timeout, _LEAST_TIME_TO_START)
            with connection.deadline(seconds, _timed_out(seconds)):
                reply = connection.receive()
        except WorkerDied as death:
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            reply = Refusal(f"While loading torch and the scenario, {death}. {last_words[:300]}")
        if isinstance(reply, Plan) and reply == (self._plan or reply):
            self._plan = reply
            return reply
        self._stop()
        changed = "The scenario or its environment changed during the run. Put it back."
        raise InputError(reply.message.strip() if isinstance(reply, Refusal) else changed)

    def measure(self, request: Request, on_stage: OnStage) -> Outcome:
        """A candidate that kills the worker costs that try. A fresh worker goes on from there."""
        tries: dict[object, Try] = {}
        began = None

        def note(stage: Stage) -> None:
            nonlocal began
            if stage.tries is not None:
                began = began or monotonic()
                tries.update((each.key, each) for each in stage.tries)
            on_stage(stage.name)

        while True:
            outcome, last = self._ask(request, note)
            if self._closed or not (last.limit and last.tries and began):
                return outcome
            last.tries[-1].reason = outcome.case.reason
            request = replace(request, tries=[*tries.values()], tuning_seconds=monotonic() - began)

    def _ask(self, request: Request, note: Callable[[Stage], None]) -> tuple[Outcome, Stage]:
        """With the stage that it ended in."""
        if self._connection is None:
            note(Stage("starting a fresh worker"))
            with suppress(InputError):  # whatever killed the last one may strike again
                self.start()
        if self._connection is None:
            self.start()
        connection, stage, left = self._connection, Stage("starting"), self._timeout
        assert connection and self._plan
        connection.send(request)
        try:
            while True:
                late = f"stopped after {stage.limit:.0f} s" if stage.limit else None
                start = monotonic()
                with connection.deadline(stage.limit or left, late or _timed_out(self._timeout)):
                    reply = connection.receive()
                left -= 0 if stage.limit else monotonic() - start
                if not isinstance(reply, Stage):
                    break
                note(stage := reply)
        except WorkerDied as death:
            reason = str(death) if stage.limit else f"while {stage.name}, {death}"
            reply = lost(request, self._plan, reason)
        assert isinstance(reply, Outcome)
        if reply.spent or connection.expired:
            self._stop()
        return reply, stage

    def close(self) -> None:
        """Any thread may call it. A case in progress ends as lost."""
        self._closed = True
        if connection := self._connection:
            connection.kill()

    def _stop(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _timed_out(seconds: float) -> str:
    return f"it timed out after {seconds:g} s; raise --timeout"


def lost(request: Request, plan: Plan, reason: str) -> Outcome:
    case = Case(
        params=request.params,
        variant=request.variant,
        status="failed",
        reason=reason,
        worker_lost=True,
        device=plan.environment.device,
        device_name=plan.environment.device_name,
        device_uuid=plan.device_uuid,
    )
    return Outcome(case, spent=True)
