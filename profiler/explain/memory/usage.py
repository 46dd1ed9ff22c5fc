"""Works out the peak memory, which modules and ops allocated it, and the growth in each step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median

from msgspec.structs import replace

from profiler import units
from profiler.explain.attribution.executed_graph import ExecutedGraph
from profiler.explain.attribution.owners import op_owners
from profiler.explain.memory.ledger import Ledger, called_op
from profiler.explain.memory.records import UNCLASSED, UNSEEN, Memory, MemoryRow, adding_up
from profiler.explain.tables import UNATTRIBUTED
from profiler.trace.events import Allocation, Op, Step, Trace

_MIN_STEPS = 3
_EVEN = 1.25  # Increases that differ by less than this factor are one tensor's, which is regrown.
_ROUNDING = 0.02  # The allocator's rounding can move a steady loop's peak by this share.


class Usage:
    """The memory during the given steps. With no steps, it covers the whole trace."""

    def __init__(self, ledger: Ledger, steps: Sequence[Step] = ()) -> None:
        self.ledger, self._steps = ledger, steps
        self.peak: Allocation | None = None
        self.peak_bytes = self.without_workspace_bytes = 0
        self.reserved_bytes: int | None = None
        self._parts, self._largest = ledger.throughout, ledger.throughout.copy()
        self._windows = [it for it in ledger.steps if self._is_wanted(it.start)]
        self._ends: list[int] = []  # This is the memory at the end of each of those steps.
        total = ledger.throughout.total()
        for event, after, parts, workspace in ledger.moments():
            self._end_steps(event.start, total)
            total = after
            if not self._is_wanted(event.start):
                continue
            # Of equal peaks the last is taken, since most is known about what is alive then.
            if total >= self.peak_bytes:
                self.peak, self.peak_bytes, self._parts = event, total, parts.copy()
            self.without_workspace_bytes = max(self.without_workspace_bytes, total - workspace)
            self.reserved_bytes = max(self.reserved_bytes or 0, event.reserved_bytes or 0) or None
            self._largest |= parts
        self._end_steps(float("inf"), total)
        self.peak_bytes = self.peak_bytes if self.peak else max(total, 0)

    def _is_wanted(self, time: int) -> bool:
        return not self._steps or any(it.start <= time < it.end for it in self._steps)

    def _end_steps(self, time: float, total: int) -> None:
        while len(self._ends) < len(self._windows) and self._windows[len(self._ends)].end <= time:
            self._ends.append(total)

    @cached_property
    def growth_bytes_per_step(self) -> float | None:
        """How much more is held after each step. Sizes that vary, or one jump, are no growth."""
        ledger, facts = self.ledger, self.ledger.facts
        if len(self._ends) < _MIN_STEPS or (facts and not facts.is_whole_process):
            return None
        numbered = zip((it.number or 0 for it in self._windows), self._ends, strict=True)
        rises = [(b - a) / max(n - m, 1) for (m, a), (n, b) in pairwise(numbered)]
        kept = [
            sum(it.size_bytes for it in self.kept if step.start <= it.start < step.end)
            for step in self._windows[1:-1]
        ]
        if min(rises) > 0 and max(rises) < _EVEN * min(rises):
            rate = median(rises)
        elif all(kept) and fmean(rises) > 0 and (len(kept) > 1 or min(rises) > 0):
            # What else is held at a step's end may change with the size of its batch.
            rate = median(kept) if fmean(rises) > median(kept) / 2 else 0
        else:
            return 0
        # On a CPU, a trace lacks the releases of older tensors, as when a queue has a limit.
        added = None if ledger.has_totals or not facts else facts.added_bytes
        return rate if added is None or added > rate * len(rises) / 2 else 0

    @cached_property
    def kept(self) -> list[Allocation]:
        """What the steps after the first allocated for good, and no known part explains."""
        ledger = self.ledger
        since = self._windows[0].end if self._windows else 0
        kept = (it for it in ledger.made if it in ledger.kept and it.start >= since)
        return [it for it in kept if ledger.parts[it] == UNCLASSED]

    @cached_property
    def alive(self) -> list[Allocation]:
        """The allocations that are alive at the peak."""
        if not (self.peak and self.ledger.has_addresses):
            return []
        events = self.ledger.events
        earlier = set(events[: events.index(self.peak) + 1])
        return [it for it in self.ledger.made if it in earlier and it.release not in earlier]

    def memory(
        self, graph: ExecutedGraph | None = None, repeats: int = 1, only: Trace | None = None
    ) -> Memory:
        """Returns the record. With `only`, the owners are among that narrowed trace's ops."""
        ledger, wanted = self.ledger, set(only.ops if only else ())
        modules = op_owners(ledger.trace, graph, repeats) if self.alive else {}
        groups = defaultdict(list)
        for each in (it for it in self.alive if not only or it.op in wanted):
            module, op = modules.get(each.op), called_op(each.op)
            key = module[0] if module else UNATTRIBUTED, op.name if op else None, ledger.parts[each]
            groups[*key, each in ledger.workspaces].append(ledger.own_bytes(each))
        owners = [
            MemoryRow(
                name=name,
                part=part,
                op=op,
                allocations=len(sizes),
                size_bytes=sum(sizes),
                share=0,
                is_workspace=is_workspace,
            )
            for (name, op, part, is_workspace), sizes in groups.items()
        ]
        memory = Memory(
            device=ledger.device,
            peak_bytes=self.peak_bytes,
            reserved_bytes=self.reserved_bytes,
            parts=dict(self._parts) if ledger.has_addresses else {},
            growth_bytes_per_step=self.growth_bytes_per_step,
            largest_parts={it: n for it, n in self._largest.most_common() if it != UNCLASSED and n},
            owners=owners,
            notes=self._notes(),
        )
        earlier = self._process_peak_bytes
        is_same = earlier <= (1 + _ROUNDING) * self.peak_bytes
        memory = with_peak(memory, max(earlier, self.peak_bytes) if is_same else self.peak_bytes)
        memory.owners = [row for row in memory.owners if not (only and row.name == UNSEEN)]
        return memory

    @property
    def _process_peak_bytes(self) -> int:
        facts = self.ledger.facts
        return (facts and facts.process_peak_bytes) or 0

    def _notes(self) -> list[str]:
        ledger = self.ledger
        if ledger.facts:
            if (earlier := self._process_peak_bytes) <= (1 + _ROUNDING) * self.peak_bytes:
                return []
            return [
                f"Before these steps, the process reached {units.size(earlier)}, as it may under "
                "cudnn.benchmark or in an evaluation. That is what max_memory_allocated() gives."
            ]
        if not ledger.has_totals:
            return ["Only what was allocated during the trace is counted."]
        inferred = (
            "The parameters and the optimiser's state are older than the trace. Their sizes follow "
            "from the gradients' shapes and the optimiser's name, so frozen weights are unclassed."
        )
        return [inferred] if ledger.throughout else []


def with_peak(memory: Memory, peak_bytes: int, rest: str = UNCLASSED) -> Memory:
    """Returns the record with parts and owners that add up to this peak."""
    parts = adding_up(memory.parts, peak_bytes, rest)
    left, owners = Counter(parts), []
    for row in sorted(memory.owners, key=lambda row: -row.size_bytes):
        if row.name != UNSEEN and (size := min(row.size_bytes, left[row.part])):
            left[row.part] -= size
            owners.append(replace(row, size_bytes=size, share=size / peak_bytes))
    owners += [
        MemoryRow(
            name=UNSEEN, part=part, op=None, allocations=None, size_bytes=n, share=n / peak_bytes
        )
        for part, n in (+left).items()
    ]
    owners.sort(key=lambda row: -row.size_bytes)
    return replace(memory, peak_bytes=peak_bytes, parts=parts, owners=owners)


def ops_of(allocations: Sequence[Allocation]) -> list[Op]:
    """Returns the ops that the program called to make these allocations."""
    return [op for each in allocations if (op := called_op(each.op))]
