"""The events of a trace, linked: a device event to its launch and op, an op to its parent."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec

Pid = int | str | None
Thread = str  # This is "pid/tid".

BACKWARD = "autograd::engine::evaluate_function"
ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"
SCOPE = re.compile(r"module: (.*) \((.*)\)")
# Under `with_stack=True`, torch names a module by its class and its number in that class.
STACK_SCOPE = re.compile(r"nn\.Module: ((.*?)(?:_\d+)?)")
MATMUL_OP = re.compile(
    r"aten::((add|b|baddb|_int_)?mm_?|_addmm_activation"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?)"
)


def scope_name(path: str, kind: str) -> str:
    """Returns the name of the annotation that marks an eager module's call."""
    return f"module: {path} ({kind})"


class Inputs(msgspec.Struct, frozen=True):
    """An op's recorded arguments: four JSON lists in step, kept as text until they are needed."""

    dims: bytes
    types: bytes
    strides: bytes
    values: bytes

    def decode(self) -> list[Argument]:
        """Parses the lists, and returns one `Argument` for each position."""
        dims, *others = (_as_list(text) for text in msgspec.structs.astuple(self))
        columns = [column if len(column) == len(dims) else [None] * len(dims) for column in others]
        return [Argument(*fields) for fields in zip(dims, *columns, strict=True)]


class Argument(msgspec.Struct):
    """One argument as the file has it. Nothing about its fields is checked."""

    dims: Any
    type: Any
    strides: Any
    value: Any


class Op(msgspec.Struct, gc=False, eq=False):
    """One call of an operator on the host."""

    name: str
    thread: Thread
    start: int
    end: int
    external_id: int
    inputs: Inputs | None
    sequence: int | None = None  # A backward op shares this autograd number with its forward op.
    hierarchy: str | None = None  # This names the TorchScript modules around the op.
    parent: Op | None = None

    def lineage(self) -> Iterator[Op]:
        """Yields this op, and then each op around it from the inside out."""
        op: Op | None = self
        while op is not None:
            yield op
            op = op.parent


def in_backward(op: Op | None) -> bool:
    """Returns whether the op ran inside autograd's backward pass."""
    return op is not None and any(outer.name.startswith(BACKWARD) for outer in op.lineage())


class Launch(msgspec.Struct, gc=False, eq=False):
    """A call of the CUDA or HIP API that puts work on a device."""

    name: str
    thread: Thread
    start: int
    end: int
    correlation: int | None
    external_id: int
    lost: bool = False  # The launch should have a kernel in the trace, but has none.
    op: Op | None = None

    @property
    def replays_graph(self) -> bool:
        """Whether this launches a whole CUDA graph."""
        return "GraphLaunch" in self.name


class DeviceEvent(msgspec.Struct, gc=False):
    """A kernel, a copy or a memset."""

    name: str
    device: int | str | None
    stream: int | str | None
    start: int
    duration: int
    correlation: int | None
    external_id: int
    pid: Pid = None
    size_bytes: int | None = None  # Only a copy or a memset has this.
    launch: Launch | None = None
    op: Op | None = None


class Allocation(msgspec.Struct, gc=False, eq=False):
    """An allocation of tensor memory or, with a negative size, a release."""

    thread: Thread
    start: int
    device: str
    size_bytes: int
    address: int | None  # Traces from before torch 1.10 have no address, and no totals.
    total_bytes: int | None  # The allocator has handed out this much, after this event.
    reserved_bytes: int | None
    failed: bool = False  # There was no room, so nothing was allocated.
    op: Op | None = None
    release: Allocation | None = None


class Held(msgspec.Struct, frozen=True, array_like=True):
    """The storage of a live tensor, and which part of the memory it counts as."""

    address: int
    size_bytes: int
    part: str


class Holder(msgspec.Struct, frozen=True):
    """A variable of the user's that keeps tensors, and the line that adds to it."""

    name: str
    where: str | None
    keeps_graph: bool


class MemoryFacts(msgspec.Struct, frozen=True):
    """What fuseprof saw of the tensors themselves. It stores these in the traces it records."""

    device: str
    held: list[Held]  # These were alive when the recording ended.
    is_whole_process: bool = False  # Otherwise only a workload's own memory counts.
    inputs: list[tuple[int, int]] = []  # Each is the time of a model's call, and an address.
    added_bytes: int | None = None  # The live tensors grew by this much during the recording.
    holder: Holder | None = None  # This grew in each step.
    process_peak_bytes: int | None = None  # This is `torch.cuda.max_memory_allocated()`.


class Card(msgspec.Struct, frozen=True, rename="camel"):
    """A GPU, as the trace describes it."""

    id: int
    name: str
    compute_major: int | None = None
    num_sms: int | None = None


class Step(msgspec.Struct, frozen=True):
    """One `ProfilerStep`."""

    number: int
    start: int
    end: int
    thread: Thread = ""


class LiveFacts(msgspec.Struct, frozen=True):
    """What `fuseprof run` saw with no profiler. It stores these in the trace that it records."""

    step_us: float | None = None  # This is the median.
    mean_step_us: float | None = None
    data_wait_us: float | None = None  # This is the mean wait for a DataLoader in one step.
    workers: int | None = None
    pins_memory: bool | None = None  # This is the DataLoader's setting.
    cores: int | None = None  # The process may use this many, beside its machine's other ranks.
    recompiles: int = 0  # This many steps compiled something, after the first two.
    compiling_us: float = 0  # This is the mean time in one step for compiling again.
    recompile_reason: str | None = None
    hit_recompile_limit: bool = False
    graph_break_reason: str | None = None


class Trace(msgspec.Struct, dict=True):
    """The linked events of one file. Every list is in order of start time."""

    events: list[DeviceEvent]
    launches: list[Launch]
    ops: list[Op]
    steps: list[Step]
    cards: dict[int | str | None, Card]
    rank: int | None
    uses_device: bool  # This is true even if the device's events are missing.
    truncated: bool
    damaged: int  # This many stretches of the file could not be read.
    untimed: int = 0  # This many kernels had no time, and are left out of `events`.
    scopes: list[Op] = []  # These are the calls of modules, each linked to its parent.
    spans: list[Op] = []  # These are the host's activities that `spans.py` knows.
    lines: list[Op] = []  # These are frames of the user's own Python code, or samples of them.
    live: LiveFacts | None = None
    annotations: list[Op] = []  # These are the program's other named ranges.
    unread: dict[str, int] = {}  # This counts the events of each category that is not known.
    whole: Trace | None = None  # This trace is some of that one's steps or ranges.
    allocations: list[Allocation] = []  # These stay whole when a trace is narrowed.
    memory_facts: MemoryFacts | None = None

    @cached_property
    def op_names(self) -> set[str]:
        """The distinct names of the ops. A look at these can save a pass over a large trace."""
        return {*map(attrgetter("name"), self.ops)}

    @cached_property
    def redispatching_ops(self) -> set[Op]:
        """The ops that call themselves again, as autocast does once it has cast the inputs."""
        return {
            op.parent for op in self.ops if op.inputs and op.parent and op.parent.name == op.name
        }


def _as_list(text: bytes) -> list[Any]:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
    return value if isinstance(value, list) else []
