"""Findings about a host that waits: for its data, for a copy, or for the GPU."""

from bisect import bisect_left, bisect_right
from collections import Counter
from math import ceil
from operator import attrgetter

from profiler.explain.findings.finding import Finding
from profiler.explain.findings.loops.step_costs import StepCosts
from profiler.explain.steps.breakdown import IDLE, idle_us
from profiler.explain.steps.intervals import covered_by, union
from profiler.explain.steps.loop import DATA, Loop, Window, on_device, starting_in
from profiler.explain.steps.replay import unprofiled_sync_cost_us
from profiler.trace.events import DeviceEvent, LiveFacts, Op
from profiler.trace.spans import SpanKind

_LARGE_COPY_BYTES = 1 << 16  # A smaller copy costs its wait, and not its bandwidth.
# Pinned memory reaches about this many bytes a nanosecond, by the card's generation.
_PINNED_RATES = {7: 12, 8: 24, 9: 50}
_MIN_SHARE_OF_GPU_TIME = 0.25
_MIN_TRACED_SYNC_SHARE = 0.15  # The profiler makes each sync dearer than it is.
_MIN_PREPARING_SHARE = 0.25
_MIN_STALLED_SHARE = 0.15
_MAX_WORKERS = 31
_UNSCALE_OP = "aten::_amp_foreach_non_finite_check_and_unscale_"
_START = attrgetter("start")


def input_bound(costs: StepCosts) -> Finding | None:
    """The host waits for the next batch."""
    loop, live = costs.loop, costs.live
    waits = loop.in_steady_steps(loop.spans[SpanKind.DATA])
    if not waits:
        return _input_without_a_loader(costs)
    # Workers run ahead while a profiler starts, so a wait that was timed without one counts.
    wait_us = live.data_wait_us
    if wait_us is None:
        wait_us = costs.per_step_us(covered_by(waits).total)
        if loop.events and not costs.parts.get(IDLE + DATA):
            return None
    if not (cost_us := costs.charge(wait_us)):
        return None
    costs.explained += waits
    # The workers must deliver a batch in the time that the rest of the step takes.
    speed_up = costs.step_us / max(costs.step_us - cost_us, costs.step_us / _MAX_WORKERS)
    has_workers = any("_MultiProcessing" in wait.name for wait in waits)
    message = f"The host waits for the DataLoader for {costs.share(wait_us)}."
    advice = _more_workers(live, has_workers, speed_up)
    if loop.events and not _loader_pins(costs):
        advice += " Give it pin_memory=True too."
    return costs.finding("input_bound", message, cost_us, advice, waits)


def _more_workers(live: LiveFacts, has_workers: bool, speed_up: float) -> str:
    """Advises no more workers than there are cores, where those are known."""
    cheaper = "make each sample cheaper to load"
    persistent = " If epochs are short, set persistent_workers=True." if has_workers else ""
    state = "Its workers cannot keep up." if has_workers else "It has no workers."
    if has_workers and not live.workers:
        return f"{state} Raise num_workers if there are cores for that, or {cheaper}.{persistent}"
    wanted = ceil((live.workers or 1) * speed_up) + 1
    if not live.cores:
        action = f"Set num_workers={wanted} if there are cores for that, or {cheaper}."
    elif wanted <= live.cores:
        action = f"Set num_workers={wanted}, or {cheaper}."
    elif live.cores > (live.workers or 0):
        action = f"Set num_workers={live.cores}, one for each core that it has, and {cheaper}."
    else:
        action = f"No core is left for another, so {cheaper}, or use more cores."
    return f"{state} {action}{persistent}"


def _loader_pins(costs: StepCosts) -> bool:
    """A trace alone shows it by its ops, or by the memory that the batches are copied from."""
    if costs.live.pins_memory is not None:
        return costs.live.pins_memory
    uploads = [it.name for it in costs.loop.copies if "HtoD" in it.name and _is_large(it)]
    pinned = bool(uploads) and all("Pinned" in name for name in uploads)
    return pinned or any(op.name == "aten::pin_memory" for op in costs.loop.ops)


def _input_without_a_loader(costs: StepCosts) -> Finding | None:
    """A loop that makes its own batches is silent for a while, and then copies one to the GPU."""
    loop, gaps = costs.loop, []
    uploads = [it for it in loop.copies if it.launch and "HtoD" in it.name and _is_large(it)]
    if not (loop.has_steps and uploads):
        return None
    busy_ends = covered_by([*loop.launches, *loop.spans[SpanKind.SYNC], *costs.explained]).ends
    steps = covered_by(loop.steady)
    for start in [it.launch.start for it in uploads if it.launch and it.launch.start in steps]:
        index = bisect_right(busy_ends, start)
        gaps.append(Window(None, max(busy_ends[index - 1] if index else 0, steps.starts[0]), start))
    wait_us = costs.per_step_us(covered_by(gaps).total)
    if not (cost_us := costs.charge(wait_us, least=_MIN_PREPARING_SHARE)):
        return None
    costs.explained += gaps
    pinning = "" if all("Pinned" in it.name for it in uploads) else " and pin_memory=True"
    return costs.finding(
        "input_bound",
        f"Before it copies a batch to the GPU, the host works alone for {costs.share(wait_us)}.",
        cost_us,
        f"If that is making the batch, move it into a DataLoader with workers{pinning}.",
        gaps,
    )


def pageable_copies(costs: StepCosts) -> Finding | None:
    """Large copies go to or from host memory that is not pinned, so they are slow and block."""
    loop, steps = costs.loop, covered_by(costs.loop.steady)
    copies = [
        event
        for event in loop.copies
        if "Pageable" in event.name and _is_large(event) and (event.launch or event).start in steps
    ]
    if not copies:
        return None
    calls = [_outermost_copy(e.op) if e.op else e.launch for e in copies if e.launch]
    blocked, copying = covered_by(filter(None, calls)), on_device(copies)
    card = loop.trace.cards.get(copies[0].device)
    rate = _PINNED_RATES[min(max((card and card.compute_major) or 7, 7), 9)]
    size_bytes = sum(event.size_bytes or 0 for event in copies)
    saved_ns = max(copying.total - size_bytes / rate, 0)
    if loop.has_steps:
        # The host stages the data before the copy starts, and the GPU has nothing to do meanwhile.
        idle_ns = sum(end - start - loop.computing_within(start, end) for start, end in blocked)
        host_ns = saved_ns + max(idle_ns - copying.total, 0)
        cost_us = costs.charge(costs.per_step_us(host_ns), costs.per_step_us(saved_ns))
        amount = costs.share(costs.per_step_us(max(idle_ns, copying.total)))
    else:  # Such a trace may be mostly start-up, so its length says nothing.
        share = copying.total / sum(event.duration for event in loop.events)
        cost_us = saved_ns / 1e3 if share >= _MIN_SHARE_OF_GPU_TIME else None
        amount = f"{share:.0%} of GPU time"
        costs.charged_us += costs.unexplained_us if cost_us else 0
    if not cost_us:
        return None
    costs.explained += filter(None, calls)
    by_direction = Counter[bool]()
    for event in copies:
        by_direction["HtoD" in event.name] += event.duration
    if by_direction[True] >= by_direction[False]:
        direction = "from"
        advice = "Give the DataLoader pin_memory=True, or keep the data in a pinned tensor."
        if _loader_pins(costs):
            advice = (
                "The DataLoader pins already, but not these tensors: they are made or converted "
                "after it, or lie in a class with no pin_memory method. Pin them."
            )
        advice += " Then copy with non_blocking=True."
    else:
        direction = "to"
        advice = "Copy into a pinned tensor with non_blocking=True, or keep the result on the GPU."
    message = f"Copies {direction} memory that is not pinned take {amount}."
    return costs.finding("pageable_copies", message, cost_us, advice, [*filter(None, calls)])


def _is_large(copy: DeviceEvent) -> bool:
    return copy.size_bytes is None or copy.size_bytes >= _LARGE_COPY_BYTES


def _outermost_copy(op: Op) -> Op:
    return [it for it in op.lineage() if it is op or it.name in ("aten::_to_copy", "aten::to")][-1]


def host_syncs(costs: StepCosts) -> Finding | None:
    """The host waits for the GPU's results, and the GPU then waits for the host's next launch."""
    loop, explained = costs.loop, covered_by(costs.explained)
    if not (loop.has_steps and loop.events):
        return None
    syncs: dict[Op, str] = {}
    for window in loop.steady:
        for sync in starting_in(loop.spans[SpanKind.SYNC], window):
            op = _op_around(loop, sync)
            # A bare synchronisation that ends a step is there to measure it.
            later = bisect_left(loop.launches, sync.end, key=_START)
            ends_step = later == len(loop.launches) or loop.launches[later].start >= window.end
            if sync.start not in explained and (op or not ends_step):
                syncs[op or sync] = op.name if op else sync.name
    blocked_us = costs.per_step_us(union((it.start, it.end) for it in syncs).total)
    # On a card that is shared, each sync also waits for another process's turn to end.
    stalled_us = costs.per_step_us(loop.stalls.overlap(covered_by(syncs)))
    if costs.live.step_us and syncs:
        step_us = costs.step_us - costs.charged_us - stalled_us
        own_us = unprofiled_sync_cost_us(loop, [*syncs], costs.explained, step_us)
        cost_us = costs.charge(own_us + stalled_us)
    else:
        cost_us = costs.charge(blocked_us, least=_MIN_TRACED_SYNC_SHARE)
    if not cost_us:
        return None
    costs.explained += syncs
    times = Counter[str]()
    for sync, name in syncs.items():
        times[name] += sync.end - sync.start
    [(name, _)] = times.most_common(1)
    count = round(len(syncs) / len(loop.steady))
    often = f"{count} times a step" if count > 1 else "once a step" if count else "in some steps"
    message = f"The host waits for the GPU {often}, mostly in {name}."
    mostly = [sync for sync in syncs if syncs[sync] == name]
    return costs.finding("host_syncs", message, cost_us, _sync_advice(loop, name), mostly)


def gpu_shared(costs: StepCosts) -> Finding | None:
    """Work that has been launched does not start, so it is not the host that the GPU waits for."""
    stalled_us = costs.per_step_us(costs.loop.stalls.overlap(covered_by(costs.loop.paced_steady)))
    if not (costs.loop.has_steps and stalled_us > _MIN_STALLED_SHARE * sum(costs.parts.values())):
        return None
    if 2 * stalled_us < idle_us(costs.parts):  # It mostly waits for the host all the same.
        return None
    costs.charge(stalled_us, least=0)
    return costs.finding(
        "gpu_shared",
        f"For {costs.share(stalled_us)} the GPU runs none of this process's work, though some is "
        "waiting. Another process probably shares the card, which distorts every time here.",
        None,
        "See who else uses it with nvidia-smi, and measure again with the card to yourself.",
        [],
    )


def _op_around(loop: Loop, sync: Op) -> Op | None:
    """Returns the outermost ATen op that the synchronisation is part of."""
    index = bisect_right(loop.ops, sync.start, key=_START)
    near = (loop.ops[i] for i in range(index - 1, max(index - 50, -1), -1))
    last = next((op for op in near if op.thread == sync.thread), None)
    around = [op for op in last.lineage() if op.end >= sync.end] if last else []
    return next((op for op in reversed(around) if op.name.startswith("aten::")), None)


def _sync_advice(loop: Loop, name: str) -> str:
    if not name.startswith("aten::"):
        return "Remove the synchronisation, or make it only every few steps."
    if name in ("aten::to", "aten::copy_", "aten::_to_copy"):
        return (
            "Copy from pinned memory with non_blocking=True, make small tensors on the GPU, and "
            "call .cpu() only every few steps."
        )
    if name not in ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::equal"):
        return "Its result's size depends on the data. Use a fixed shape, such as by torch.where."
    advice = "Keep values on the GPU, and read them with one .item() or .tolist() every few steps."
    if any(op.name == _UNSCALE_OP for op in loop.ops):
        advice += " GradScaler reads one too, unless the optimiser has fused=True."
    return advice
