"""A trace, and the tables that are worked out from it on first use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from profiler.explain.attribution.conv_calls import ConvCall, conv_calls
from profiler.explain.attribution.counted_launches import Work
from profiler.explain.kernels.counters import Counters
from profiler.explain.memory.ledger import ledger_of
from profiler.explain.memory.usage import Usage
from profiler.explain.ops.conv_arguments import read_flag
from profiler.explain.ops.conv_table import ConvRow, conv_rows
from profiler.explain.ops.convolution import Convolution
from profiler.explain.ops.matmul_table import MatmulRow, matmul_owners, matmul_rows
from profiler.explain.ops.onednn import Primitive
from profiler.explain.ops.peaks import Peaks, is_amd
from profiler.explain.ops.roofline_table import RooflineRow, roofline_rows
from profiler.explain.steps.breakdown import StepBreakdown, step_breakdowns
from profiler.explain.steps.loop import Loop
from profiler.explain.tables import KernelRow, kernel_rows
from profiler.trace.activity import Activity, device_activity
from profiler.trace.events import Op, Trace
from profiler.trace.steps import select_steps


@dataclass
class Evidence:
    """What tables and findings are made from.

    The trace holds `repeats` calls of the workload, and figures in microseconds are for one of
    them.
    """

    trace: Trace
    peaks: Peaks = field(default_factory=Peaks)
    # Only a live run knows the remaining fields.
    repeats: int = 1
    median_us: float | None = None
    flags: dict[str, bool] = field(default_factory=dict)
    primitives: Sequence[Primitive] = ()
    # The workload's input and its layout stand in for a convolution whose op was not recorded.
    given: Convolution | None = None
    counters: dict[Work, Counters] = field(default_factory=dict)
    is_loop: bool = False  # The trace is of a user's program, and not of one measured call.
    program: Trace | None = None  # `trace` holds only the steady steps of this one.

    def of_one_step(self) -> "Evidence":
        """Returns the evidence for the mean of the steps that the trace marks, if it marks any."""
        if not self.trace.steps or self.trace.truncated:
            return self
        numbers = [window.number or 0 for window in self.loop.steady]
        steady = select_steps(self.trace, [range(number, number + 1) for number in numbers])
        if not (steady.events if self.trace.events else steady.ops):
            return self
        return replace(self, trace=steady, repeats=len(numbers), program=self.trace)

    @property
    def steps_in_a_call(self) -> float:
        """How many of a loop's steps the figures in microseconds cover."""
        return 1 if self.program else len(self.loop.windows) / self.repeats

    def micros(self, nanoseconds: int) -> float:
        """Converts nanoseconds of the whole trace to microseconds of one call."""
        return nanoseconds / 1e3 / self.repeats

    def flag(self, name: str) -> bool | None:
        """Returns one of cuDNN's flags, as the run set it or as every convolution recorded it."""
        if name in self.flags:
            return self.flags[name]
        values = {read_flag(name, op.name, op.inputs) for op in self._flagged_ops}
        return values.pop() if len(values) == 1 else None

    @cached_property
    def _flagged_ops(self) -> list[Op]:
        return [op for op in self.owners if op and op.name == "aten::_convolution"]

    @cached_property
    def device_time_us(self) -> float:
        """The sum over one call's kernels, copies and memsets."""
        return self.micros(sum(event.duration for event in self.trace.events))

    @cached_property
    def lost_launches(self) -> int:
        """The launches with no kernel. A cut-off file has none, as theirs may follow the cut."""
        trace = self.trace
        lost = 0 if trace.truncated else sum(launch.lost for launch in trace.launches)
        return max(lost, trace.untimed)  # A CUDA graph's kernels have no launch of their own.

    @cached_property
    def on_rocm(self) -> bool:
        """Whether the trace is from an AMD card."""
        launched_by_hip = any(launch.name.startswith("hip") for launch in self.trace.launches[:1])
        return launched_by_hip or any(map(is_amd, self.trace.cards.values()))

    @cached_property
    def activity(self) -> list[Activity]:
        """The busy and idle time of each device."""
        return device_activity(self.trace)

    @cached_property
    def loop(self) -> Loop:
        """The steps, and what the host and the GPU did in them."""
        return Loop(self.program or self.trace)

    @cached_property
    def breakdown(self) -> list[StepBreakdown]:
        """The parts of each step."""
        return step_breakdowns(self.loop)

    @cached_property
    def usage(self) -> Usage | None:
        """The memory, if the trace has it. A warm-up step counts too, since it has to fit."""
        trace = self.program or self.trace
        ledger = ledger_of(trace)
        return Usage(ledger, trace.steps if trace.whole else ()) if ledger else None

    @cached_property
    def kernels(self) -> list[KernelRow]:
        """The kernel table."""
        rows = kernel_rows(self.trace, self.repeats)
        for row in rows:
            counted = (each for (name, _), each in self.counters.items() if name == row.name)
            row.counters = max(counted, key=lambda each: each.time_us or 0, default=None)
        return rows

    @cached_property
    def owners(self) -> dict[Op | None, ConvCall]:
        """The convolution call that each op is part of."""
        return conv_calls(self.trace)

    @cached_property
    def calls(self) -> list[ConvCall]:
        """Every call of a convolution."""
        return [call for op, call in self.owners.items() if op is call.op]

    @cached_property
    def convs(self) -> list[ConvRow]:
        """The conv table."""
        flags = {name: self.flag(name) for name in ("benchmark", "deterministic", "tf32")}
        return conv_rows(self.trace, self.calls, self.peaks, flags, self.repeats)

    @cached_property
    def product_owners(self) -> dict[Op | None, Op]:
        """The matrix product or attention that each op is part of."""
        return matmul_owners(self.trace, self.owners)

    @cached_property
    def matmuls(self) -> list[MatmulRow]:
        """The matmul table."""
        return matmul_rows(self.trace, self.product_owners, self.peaks, self.repeats)

    @cached_property
    def roofline(self) -> list[RooflineRow]:
        """The roofline table."""
        maths_ops = {*self.owners, *self.product_owners}
        maths: list[ConvRow | MatmulRow] = [*self.convs, *self.matmuls]
        return roofline_rows(self.trace, maths, maths_ops, self.peaks, self.repeats)
