"""Workers on a Ray cluster. Each card gets an actor, which keeps a local worker on its node."""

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
from profiler.jobs.protocol import CaseRequest, CaseResult, Ready
from profiler.jobs.worker import LocalWorker, OnStage, Worker, worker_lost_result
from profiler.runs.records import Job

_CONNECT_TIMEOUT_S, _PLACEMENT_TIMEOUT_S = 5, 120


@contextmanager
def ray_workers(address: str, job: Job, log: Path, timeout: float) -> Iterator[list[Worker]]:
    """Joins the cluster, and yields a worker for each card, or on the CPU for each node."""
    ray = _connect(address)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        wanted = job.settings.device
        cards = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        on_gpu = wanted != "cpu" and bool(cards or wanted != "auto")
        chosen_nodes = cards if on_gpu else [node for node in nodes if node["Resources"].get("CPU")]
        if not chosen_nodes:
            raise InputError(f"The cluster has no {'GPU' if on_gpu else 'CPU'}. See `ray status`.")
        job = replace(job, settings=replace(job.settings, device="cuda" if on_gpu else "cpu"))
        yield [_RayWorker(ray, node, job, log, timeout) for node in chosen_nodes]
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
        if found[1]:  # Ray itself would keep trying for many minutes.
            socket.create_connection((found[1], int(found[2])), _CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address} ({summarise(error)}). See `ray status`."
        ) from None
    return ray


class _RayWorker:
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
        self._ready: Ready | None = None
        self._closed = False

    def start(self) -> Ready:
        ray = self._ray
        if self._closed:
            raise InputError("The run has ended.")
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._id, soft=False)
        host = ray.remote(_NodeActor).options(scheduling_strategy=here, **self._needs)
        self._actor = host.remote(*self._arguments)
        try:
            ray.get(self._actor.drain_log.remote(), timeout=_PLACEMENT_TIMEOUT_S)
            ready: Ready = self._wait_for(self._actor.start.remote())
        except ray.exceptions.RayError as error:
            self._stop()
            raise InputError(
                f"No worker starts on {self.name} ({summarise(error)}). The node must be free, "
                "and have fuseprof installed."
            ) from None
        if ready.environment != (self._ready or ready).environment:
            raise InputError(f"The new worker on {self.name} has another card or other versions.")
        self._ready = ready
        return ready

    def measure(self, request: CaseRequest, on_stage: OnStage) -> CaseResult:
        if self._actor is None:
            on_stage("starting a fresh worker")
            self.start()
        assert self._ready
        on_stage(f"on {self.name}")
        try:
            result: CaseResult = self._wait_for(self._actor.measure.remote(request))
        except self._ray.exceptions.RayError as error:
            self._stop()
            result = worker_lost_result(
                request, self._ready, f"its Ray worker died ({type(error).__name__})"
            )
        result.case.node = self.name
        return result

    def close(self) -> None:
        self._closed = True
        if actor := self._actor:
            self._ray.kill(actor)

    def _stop(self) -> None:
        self._ray.kill(self._actor)
        self._actor = None

    def _wait_for(self, reference: Any) -> Any:
        try:
            answer = self._ray.get(reference)
        except InputError as error:  # Ray raises a subclass whose text holds a traceback.
            raise InputError(str(getattr(error, "cause", error))) from None
        with suppress(self._ray.exceptions.RayError), self._log.open("ab") as log:
            log.write(self._ray.get(self._actor.drain_log.remote()))
        return answer


class _NodeActor:
    """Runs on the node, where Ray has narrowed CUDA_VISIBLE_DEVICES to one card."""

    def __init__(self, job: Job, text: bytes | None, timeout: float) -> None:
        # Ray sets this variable, but the thread count is for torch and --threads to decide.
        os.environ.pop("OMP_NUM_THREADS", None)
        folder = Path(tempfile.mkdtemp(prefix="fuseprof-"))
        file = Path(job.source)
        if text is not None and not (file.is_file() and file.read_bytes() == text):
            (folder / file.name).write_bytes(text)
            job = replace(job, source=str(folder / file.name))
        (folder / "log").touch()
        self._log = (folder / "log").open("rb")
        self._worker = LocalWorker(job, folder / "log", timeout)

    def start(self) -> Ready:
        return self._worker.start()

    def measure(self, request: CaseRequest) -> CaseResult:
        return self._worker.measure(request, lambda stage: None)

    def drain_log(self) -> bytes:
        return self._log.read()
