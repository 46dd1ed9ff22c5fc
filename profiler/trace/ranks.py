"""Separates the processes of a merged trace, whose ids mean something only within one process."""

import re
from collections import defaultdict
from typing import NamedTuple

from profiler.trace.events import DeviceEvent, Launch, Op, Pid, Thread, Trace


class Process(NamedTuple):
    """The events of one host process, and those of the devices that it used."""

    ops: list[Op]
    launches: list[Launch]
    events: list[DeviceEvent]


def split_by_process(trace: Trace) -> list[Process]:
    """Returns one part for each process that launched work. Most traces have only one."""
    hosts = {pid_of(thread) for thread in {launch.thread for launch in trace.launches}}
    if len(hosts) < 2:
        return [Process(trace.ops, trace.launches, trace.events)]
    processes: dict[str, Process] = defaultdict(lambda: Process([], [], []))
    for launch in trace.launches:
        processes[pid_of(launch.thread)].launches.append(launch)
    starts = {
        host: {launch.correlation: launch.start for launch in reversed(process.launches)}
        for host, process in processes.items()
    }
    for op in trace.ops:
        processes[pid_of(op.thread)].ops.append(op)
    by_pid: dict[Pid, list[DeviceEvent]] = defaultdict(list)
    for event in trace.events:
        by_pid[event.pid].append(event)
    for pid, events in by_pid.items():
        host = max(starts, key=lambda host: _fit(pid, events, host, starts[host]))
        processes[host].events.extend(events)
        for event in events:  # A launch that is taken cannot explain another device's event.
            starts[host].pop(event.correlation, None)
    return list(processes.values())


def separate_devices(trace: Trace) -> None:
    """Names a device by its `pid` if other ranks have a device of the same number."""
    pids: dict[Pid, set[Pid]] = defaultdict(set)
    for device, pid in {(event.device, event.pid) for event in trace.events}:
        pids[device].add(pid)
    if all(len(each) == 1 for each in pids.values()):
        return
    cards = {pid: trace.cards.get(device) for device in pids for pid in pids[device]}
    trace.cards = {pid: card for pid, card in cards.items() if card}
    for event in trace.events:
        event.device = event.pid


def _fit(
    pid: Pid, events: list[DeviceEvent], host: str, starts: dict[int | None, int]
) -> tuple[bool, int, int]:
    """Ranks a host as the source of a device's events. Nothing in the file says so directly.

    The best has the device's label, such as "rank1", then the most launches that precede their
    events, and then the shortest wait between the two.
    """
    labels = {re.sub(r"\d+$", "", name) for name in (str(pid), host)}
    waits = [e.start - starts[e.correlation] for e in events if e.correlation in starts]
    waits = [wait for wait in waits if wait >= 0]
    return len(labels) == 1 and any(labels), len(waits), -min(waits, default=0)


def pid_of(thread: Thread) -> str:
    """Returns the process that a thread belongs to."""
    return thread.rpartition("/")[0]
