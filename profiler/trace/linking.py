"""Links ops to their parents, device events to their launches, and allocations to releases."""

from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter

from profiler.trace.events import Allocation, DeviceEvent, Launch, Op, Thread, Trace
from profiler.trace.ranks import Process, pid_of, split_by_process

# Old traces round starts and durations to microseconds, so a child can seem to outlast its parent.
_ROUNDING_NS = 1000
_START = attrgetter("start")


def link(trace: Trace) -> None:
    """Gives ops their parents, device events their launches, and everything else its op."""
    _nest(trace.scopes)
    threads = _nest(trace.ops)
    for process in split_by_process(trace):
        _link_process(process, threads)
    _link_allocations(trace.allocations, threads)


def _link_allocations(allocations: list[Allocation], threads: dict[Thread, list[Op]]) -> None:
    live: dict[tuple[str, str, int | None], Allocation] = {}
    for event in allocations:
        event.op = _op_at(event, threads)
        if event.address is None or event.failed:
            continue
        key = pid_of(event.thread), event.device, event.address
        # A release on a thread that was not recorded shows only when its address is used again.
        if earlier := live.pop(key, None):
            earlier.release = event
        if event.size_bytes > 0:
            live[key] = event


def _link_process(process: Process, threads: dict[Thread, list[Op]]) -> None:
    by_id = {op.external_id: op for op in process.ops if op.external_id}
    launches: dict[int | None, list[Launch]] = defaultdict(list)
    capturing = 0
    for launch in process.launches:
        # While a CUDA graph is being captured, a launch is recorded and nothing runs.
        if "Capture" in launch.name:
            capturing = max(0, capturing + (1 if "Begin" in launch.name else -1))
            continue
        launch.op = _op_of(launch, by_id, threads)
        # Empty copies and memsets leave no device event, so only kernels can count as lost.
        launch.lost = "Launch" in launch.name and not capturing
        # ROCm can write 0 for a correlation id, and then nothing shows whether the kernel ran.
        if launch.correlation == 0 and process.events:
            launch.lost = False
            continue
        launches[launch.correlation].append(launch)
    launches.pop(None, None)

    for event in process.events:
        if candidates := launches.get(event.correlation):
            event.launch = _launch_of(event, candidates)
            event.op = event.launch.op
        elif event.external_id != event.correlation:
            event.op = by_id.get(event.external_id)


def _nest(ops: list[Op]) -> dict[Thread, list[Op]]:
    threads: dict[Thread, list[Op]] = defaultdict(list)
    for op in ops:
        earlier = threads[op.thread]
        parent = earlier[-1] if earlier else None
        while parent and (parent.end <= op.start or parent.end + _ROUNDING_NS < op.end):
            parent = parent.parent
        op.parent = parent
        earlier.append(op)
    return threads


def _op_of(launch: Launch, by_id: dict[int, Op], threads: dict[Thread, list[Op]]) -> Op | None:
    """Returns the op that the launch names, if credible, or else the innermost one around it."""
    # Some Kineto versions write the correlation id in place of the op's id.
    op = by_id.get(launch.external_id) if launch.external_id != launch.correlation else None
    if op and op.start - _ROUNDING_NS <= launch.start <= op.end + _ROUNDING_NS:
        return op
    return _op_at(launch, threads)


def _op_at(event: Launch | Allocation, threads: dict[Thread, list[Op]]) -> Op | None:
    ops = threads.get(event.thread, [])
    index = bisect_right(ops, event.start, key=_START)
    around = ops[index - 1].lineage() if index else ()
    return next((op for op in around if op.end > event.start), None)


def _launch_of(event: DeviceEvent, candidates: list[Launch]) -> Launch:
    """Ids repeat in traces that were joined end to end. The launch is the last before the event."""
    if len(candidates) == 1:
        candidates[0].lost = False
        return candidates[0]
    index = max(0, bisect_right(candidates, event.start, key=_START) - 1)
    launch = candidates[index]
    launch.lost = False
    # A runtime call can enclose a driver call.
    if index and candidates[index - 1].end >= launch.end:
        candidates[index - 1].lost = False
    return launch
