"""The manager's view of a worker: one device, whose process is replaced when it dies or hangs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.jobs.protocol import CaseRequest, CaseResult, Progress, Ready, StartupError
from profiler.jobs.worker_process import WorkerDied, WorkerProcess
from profiler.runs.records import Case, Job
from profiler.runs.tuning import Try

OnStage = Callable[[str], None]

_MIN_STARTUP_TIMEOUT_S = 600


class Worker(Protocol):
    """Measures one case at a time. It raises InputError if it can measure no more."""

    name: str

    def start(self) -> Ready:
        """Starts the process, and waits until it has loaded the scenario."""

    def measure(self, request: CaseRequest, on_stage: OnStage) -> CaseResult:
        """Measures one case. If the process dies, the case fails and the next gets a new one."""

    def close(self) -> None:
        """Ends the process, and with it any case in progress. Any thread may call this."""


class LocalWorker:
    """A worker whose process runs on this machine."""

    def __init__(self, job: Job, log: Path, timeout_s: float) -> None:
        self.name = job.settings.device
        self._job, self._log, self._timeout_s = job, log, timeout_s
        self._process: WorkerProcess | None = None
        self._ready: Ready | None = None
        self._closed = False
        self._repeat: int | None = None  # The current process has measured cases of this round.

    def start(self) -> Ready:
        """Starts a process. A replacement must report the same as the first one did."""
        process = self._process = WorkerProcess(self._log)
        if self._closed:  # Another thread closed this worker while the process was starting.
            process.kill()
        process.send(self._job)
        try:
            timeout_s = max(self._timeout_s, _MIN_STARTUP_TIMEOUT_S)
            with process.deadline(timeout_s, _timed_out(timeout_s)):
                reply = process.receive()
        except WorkerDied as death:
            last_line = process.log.finish()
            reply = StartupError(
                f"While loading torch and the scenario, {death}. {last_line[:300]}"
            )
        if isinstance(reply, Ready) and reply == (self._ready or reply):
            self._ready = reply
            return reply
        self._discard_process()
        if isinstance(reply, StartupError):
            raise InputError(reply.message.strip())
        raise InputError("The scenario or its environment changed during the run. Put it back.")

    def measure(self, request: CaseRequest, on_stage: OnStage) -> CaseResult:
        """Measures one case. If a tuning candidate kills the process, a new one goes on tuning."""
        tries: dict[object, Try] = {}
        tuning_start = None
        if self._repeat not in (None, request.repeat):
            self._discard_process()
        self._repeat = request.repeat

        def on_progress(progress: Progress) -> None:
            nonlocal tuning_start
            if progress.tries is not None:
                tuning_start = tuning_start or monotonic()
                tries.update((each.key, each) for each in progress.tries)
            on_stage(progress.stage)

        while True:
            result, last = self._request(request, on_progress)
            # Only a running candidate has a time limit, so without one the case is over.
            if self._closed or not (last.time_limit_s and last.tries and tuning_start):
                return result
            last.tries[-1].reason = result.case.reason
            request = replace(
                request,
                earlier_tries=[*tries.values()],
                tuning_elapsed_s=monotonic() - tuning_start,
            )

    def close(self) -> None:
        """Kills the process. Any thread may call this."""
        self._closed = True
        if process := self._process:
            process.kill()

    def _request(
        self, request: CaseRequest, on_progress: Callable[[Progress], None]
    ) -> tuple[CaseResult, Progress]:
        """Sends one request, and returns its result with the last progress message before it."""
        if self._process is None:
            on_progress(Progress("starting a fresh worker"))
            # The replacement can fail to start for the same reason, so it gets two attempts.
            with suppress(InputError):
                self.start()
        if self._process is None:
            self.start()
        process, progress, remaining_s = self._process, Progress("starting"), self._timeout_s
        assert process and self._ready
        process.send(request)
        try:
            while True:
                if limit_s := progress.time_limit_s:
                    with process.deadline(limit_s, f"stopped after {limit_s:.0f} s"):
                        reply = process.receive()
                else:
                    start = monotonic()
                    with process.deadline(remaining_s, _timed_out(self._timeout_s)):
                        reply = process.receive()
                    remaining_s -= monotonic() - start
                if not isinstance(reply, Progress):
                    break
                on_progress(progress := reply)
        except WorkerDied as death:
            reason = str(death) if progress.time_limit_s else f"while {progress.stage}, {death}"
            reply = worker_lost_result(request, self._ready, reason)
        assert isinstance(reply, CaseResult)
        if reply.needs_restart or process.missed_deadline:
            self._discard_process()
        return reply, progress

    def _discard_process(self) -> None:
        if self._process:
            self._process.close()
        self._process = None


def worker_lost_result(request: CaseRequest, ready: Ready, reason: str) -> CaseResult:
    """Returns the failed result of a case whose worker died. --resume tries such a case again."""
    case = Case(
        params=request.params,
        variant=request.variant,
        status="failed",
        reason=reason,
        worker_lost=True,
        device=ready.environment.device,
        device_name=ready.environment.device_name,
        device_uuid=ready.device_uuid,
    )
    return CaseResult(case, needs_restart=True)


def _timed_out(seconds: float) -> str:
    return f"it timed out after {seconds:g} s; raise --timeout"
