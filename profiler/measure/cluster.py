"""Lanes on a Ray cluster: an actor for each card, which keeps a local lane on its node."""

import logging
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from profiler.errors import InputError, summarise
from profiler.measure.lane import Lane, LocalLane, OnStage, lost
from profiler.measure.messages import Outcome, Plan, Request
from profiler.runs.records import Job

_SECONDS_TO_CONNECT, _SECONDS_TO_PLACE = 5, 120


@contextmanager
def ray_lanes(address: str, job: Job, log: Path, timeout: float) -> Iterator[list[Lane]]:
    """One for each card. With no cards, or on the CPU, one for each node."""
    ray = _connect(address)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        wanted = job.settings.device
        cards = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        on_gpu = wanted != "cpu" and bool(cards or wanted != "auto")
        places = cards if on_gpu else [node for node in nodes if node["Resources"].get("CPU")]
        if not places:
            raise InputError(f"The cluster has no {'GPU' if on_gpu else 'CPU'}. See `ray status`.")
        job = replace(job, settings=replace(job.settings, device="cuda" if on_gpu else "cpu"))
        yield [_RayLane(ray, node, job, log, timeout) for node in places]
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    found = re.fullmatch(r"auto|(?:ray://)?\[?(.+?)\]?:([0-9]{1,5})", address)
    if not found:
        raise InputError(f"--ray takes auto or HOST:PORT of a running cluster, not {address!r}.")
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'fuseprof[ray]'.") from None
    try:
        if found[1]:  # Ray itself would keep trying for many minutes
            socket.create_connection((found[1], int(found[2])), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address} ({summarise(error)}). See `ray status`."
        ) from None
    return ray


class _RayLane:
    def __init__(self, ray: Any, node: dict[str, Any], job: Job, log: Path, timeout: float) -> None:
        self._id = node["NodeID"]
        self.name = f"{node['NodeManagerAddress']}/{self._id[:8]}"
        self._ray, self._log = ray, log
        on_gpu = job.settings.device == "cuda"
        self._needs = {
            "num_gpus": int(on_gpu),
            "num_cpus": 0 if on_gpu else node["Resources"]["CPU"],
        }
        text = (
            Path(job.source).read_bytes()
            if job.kind == "scenario" and job.source.endswith(".py")
            else None
        )
        self._arguments = (job, text, timeout)
        self._actor: Any = None
        self._plan: Plan | None = None
        self._closed = False

    def start(self) -> Plan:
        ray = self._ray
        if self._closed:
            raise InputError("The run has ended.")
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._id, soft=False)
        host = ray.remote(_Host).options(scheduling_strategy=here, **self._needs)
        self._actor = host.remote(*self._arguments)
        try:
            ray.get(self._actor.drain_log.remote(), timeout=_SECONDS_TO_PLACE)
            plan: Plan = self._ask(self._actor.start.remote())
        except ray.exceptions.RayError as error:
            self._stop()
            raise InputError(
                f"No worker starts on {self.name} ({summarise(error)}). The node must be free, "
                "and have fuseprof installed."
            ) from None
        if plan.environment != (self._plan or plan).environment:
            raise InputError(f"The new worker on {self.name} has another card or other versions.")
        self._plan = plan
        return plan

    def measure(self, request: Request, on_stage: OnStage) -> Outcome:
        if self._actor is None:
            on_stage("starting a fresh worker")
            self.start()
        assert self._plan
        on_stage(f"on {self.name}")
        try:
            outcome: Outcome = self._ask(self._actor.measure.remote(request))
        except self._ray.exceptions.RayError as error:
            self._stop()
            outcome = lost(request, self._plan, f"its Ray worker died ({type(error).__name__})")
        outcome.case.node = self.name
        return outcome

    def close(self) -> None:
        self._closed = True
        if actor := self._actor:
            self._ray.kill(actor)

    def _stop(self) -> None:
        self._ray.kill(self._actor)
        self._actor = None

    def _ask(self, promise: Any) -> Any:
        try:
            answer = self._ray.get(promise)
        except InputError as error:  # Ray's subclass of it, which holds a traceback
            raise InputError(str(getattr(error, "cause", error))) from None
        with suppress(self._ray.exceptions.RayError), self._log.open("ab") as log:
            log.write(self._ray.get(self._actor.drain_log.remote()))
        return answer


class _Host:
    """Runs on the node. Ray has narrowed CUDA_VISIBLE_DEVICES to its card."""

    def __init__(self, job: Job, text: bytes | None, timeout: float) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it; leave threads to torch and --threads
        folder = Path(tempfile.mkdtemp(prefix="fuseprof-"))
        file = Path(job.source)
        if text is not None and not (file.is_file() and file.read_bytes() == text):
            (folder / file.name).write_bytes(text)
            job = replace(job, source=str(folder / file.name))
        (folder / "log").touch()
        self._log = (folder / "log").open("rb")
        self._lane = LocalLane(job, folder / "log", timeout)

    def start(self) -> Plan:
        return self._lane.start()

    def measure(self, request: Request) -> Outcome:
        return self._lane.measure(request, lambda stage: None)

    def drain_log(self) -> bytes:
        return self._log.read()
