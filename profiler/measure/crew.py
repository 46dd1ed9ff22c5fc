"""The lanes of a run: opened, held to one environment, and kept busy."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.measure.cluster import ray_lanes
from profiler.measure.lane import Lane, LocalLane
from profiler.measure.messages import Outcome, Plan, Request
from profiler.measure.placement import Placement
from profiler.runs.records import Environment, Job


class Crew:
    def __init__(
        self, lanes: list[Lane], threads: ThreadPoolExecutor, warn: Callable[[str], None]
    ) -> None:
        self._lanes, self._threads, self._warn = lanes, threads, warn

    def start(self, recorded: Environment | None, *, all_or_none: bool) -> Plan:
        """Keep the lanes that are like a resumed run, or else like most of the others."""
        plans: dict[Lane, Plan] = {}
        faults: dict[Lane, str] = {}
        for lane, start in [(lane, self._threads.submit(lane.start)) for lane in self._lanes]:
            try:
                plans[lane] = start.result()
            except InputError as error:
                faults[lane] = str(error)
        if plans:
            kinds = Counter(tuple(plan.environment.facts().items()) for plan in plans.values())
            usual = recorded.facts() if recorded else dict(kinds.most_common(1)[0][0])
            for lane, plan in plans.items():
                facts = plan.environment.facts().items()
                if unlike := [f"{k} is {v}, not {usual[k]}" for k, v in facts if v != usual[k]]:
                    faults[lane] = (
                        f"Figures from {lane.name if len(self._lanes) > 1 else 'here'} would not "
                        f"compare with the rest: {'; '.join(unlike[:4])}. Make a new run for "
                        "them, and use `fuseprof compare`."
                    )
        if faults and (all_or_none or len(faults) == len(self._lanes)):
            raise InputError(next(iter(faults.values())))
        for lane, fault in faults.items():
            self._retire(lane, fault)
        return plans[self._lanes[0]]

    def measure(
        self, requests: Sequence[Request], on_stage: Callable[[Request, str], None]
    ) -> Iterator[Outcome]:
        """In the order that they end. A lane gets its next case once its last has been taken."""
        waiting, idle = deque(requests), deque(self._lanes)
        busy: dict[Future[Outcome], tuple[Lane, Request]] = {}
        while waiting or busy:
            while waiting and idle:
                lane, request = idle.popleft(), waiting.popleft()
                task = self._threads.submit(lane.measure, request, partial(on_stage, request))
                busy[task] = lane, request
            for task in wait(busy, return_when=FIRST_COMPLETED).done:
                lane, request = busy.pop(task)
                try:
                    outcome = task.result()
                except InputError as error:
                    if len(self._lanes) == 1:
                        raise InputError(f"{error} Then go on with --resume.") from None
                    self._retire(lane, str(error))
                    waiting.appendleft(request)
                else:
                    yield outcome
                    idle.append(lane)

    def _retire(self, lane: Lane, fault: str) -> None:
        self._warn(f"Going on without {lane.name}. {fault}")
        self._lanes.remove(lane)
        lane.close()


@contextmanager
def open_crew(
    job: Job, placement: Placement, log: Path, warn: Callable[[str], None]
) -> Iterator[Crew]:
    with ExitStack() as stack:
        lanes: list[Lane]
        if placement.ray is not None:
            lanes = stack.enter_context(ray_lanes(placement.ray, job, log, placement.timeout))
        else:
            devices = [f"cuda:{index}" for index in placement.gpus] or [job.settings.device]
            jobs = [replace(job, settings=replace(job.settings, device=d)) for d in devices]
            lanes = [LocalLane(each, log, placement.timeout) for each in jobs]
        threads = stack.enter_context(ThreadPoolExecutor(len(lanes)))
        for lane in lanes:  # first, which frees the threads
            stack.callback(lane.close)
        yield Crew(lanes, threads, warn)
