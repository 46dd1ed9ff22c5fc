"""What run.json holds. docs/formats.md describes each key.

Released run folders must always open: add fields with defaults, and never change or drop one.
"""

import os
import re
from pathlib import PurePath
from typing import Literal
from urllib.parse import quote, unquote_to_bytes

import msgspec

from profiler.explain.attribution.modules import ModuleRow
from profiler.explain.findings import Finding
from profiler.explain.fusion.fused import Fused
from profiler.explain.fusion.report import FusionReport
from profiler.explain.kernels.rules import MATHS_ROLES, Role
from profiler.explain.memory.records import Memory
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.ops.matmul_table import MatmulRow
from profiler.explain.ops.onednn import Primitive
from profiler.explain.ops.roofline_table import RooflineRow
from profiler.explain.steps.breakdown import StepBreakdown
from profiler.explain.tables import KernelRow, Row
from profiler.runs.tuning import ScriptTuning, Tuning
from profiler.version import FORMAT_VERSION

Value = bool | int | float | str
Params = dict[str, Value]
Key = tuple[frozenset[tuple[str, Value]], str]

EAGER, TUNED, STEP, COSTLY_STEP = "eager", "tuned", "step", "costly_step"
ONE_TOKEN = "A step is one token: a call of the model inside generate()."
BUSY_WAIT_SHARE = 0.1  # Threads that wait this share of the time for a core have a busy neighbour.
_HOST_MATTERS = 0.3
_QUOTED = "file://"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a run. None leaves a value to torch, the scenario file or the default."""

    device: str = "auto"
    cudnn_benchmark: bool | None = None
    deterministic: bool | None = None
    tf32: bool | None = None
    threads: int | None = None
    max_time: float | None = None
    cold: bool = False
    graph: bool = False
    recompile: bool = False
    tune: bool = False
    allow: str | None = None
    budget: float | None = None
    processes: int | None = None
    also: tuple[str, ...] | None = None
    counters: bool = False
    package: bool = False

    @property
    def tuned_variants(self) -> dict[str, str | None]:
        """The variants that --tune adds, each with what it may use beyond the exact rewrites."""
        inexact = {f"{TUNED}_{self.allow.replace(',', '_')}": self.allow} if self.allow else {}
        return {TUNED: None, **inexact} if self.tune else {}


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for, which is all that resuming a run needs."""

    kind: Literal["scenario", "layer", "model"] = "scenario"
    source: str  # This is as on the command line, but a path is absolute. See `stored_source`.
    inputs: str = ""
    method: str = ""
    values: dict[str, list[str]] = {}
    sweep: bool = False
    variants: list[str] = []
    settings: Settings = Settings()

    @property
    def local_source(self) -> str:
        """The source as the file system has it."""
        quoted = self.source.removeprefix(_QUOTED)
        return self.source if quoted == self.source else os.fsdecode(unquote_to_bytes(quoted))

    @property
    def name(self) -> str:
        """The scenario's name, or else "layer" or "model"."""
        return PurePath(self.source).stem if self.kind == "scenario" else self.kind


def stored_source(source: str) -> str:
    """Returns a job's source as JSON can hold it: a path that is not UTF-8 becomes a file URL."""
    raw = os.fsencode(source)
    return source if raw.decode(errors="replace") == source else _QUOTED + quote(raw, "/:")


class Environment(msgspec.Struct, kw_only=True):
    """The device, the flags and the versions that a run was measured with."""

    device: str
    device_name: str | None
    threads: int
    cudnn_benchmark: bool
    deterministic: bool
    tf32: bool
    tf32_matmul: bool
    torch: str
    cuda: str | None
    cudnn: str | None
    driver: str | None
    python: str
    platform: str
    fuseprof: str
    cold: bool = False

    @property
    def on_gpu(self) -> bool:
        """Whether the run's device is a GPU."""
        return self.device != "cpu"

    @property
    def any_tf32(self) -> bool:
        """Whether convolutions or matrix products may use TF32."""
        return self.tf32 or self.tf32_matmul

    @property
    def flags(self) -> dict[str, bool]:
        """cuDNN's flags, by the names that the findings know them by."""
        return {
            "benchmark": self.cudnn_benchmark,
            "deterministic": self.deterministic,
            "tf32": self.tf32,
        }

    def facts(self) -> dict[str, Value | None]:
        """Returns what must match for figures to compare. The card's number is left out."""
        return msgspec.structs.asdict(self) | {"device": self.device.partition(":")[0]}


class Case(msgspec.Struct, kw_only=True):
    """One set of parameters under one variant. Its figures are for one call of the workload."""

    params: Params
    variant: str
    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    worker_lost: bool = False
    device: str | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    node: str | None = None
    median_us: float | None = None
    iqr_us: float | None = None
    samples: int | None = None
    steady: bool | None = None
    host_us: float | None = None
    backward_us: float | None = None
    first_call_us: float | None = None
    specialise_us: float | None = None
    new_shape_us: float | None = None
    warmup_calls: int | None = None
    device_time_us: float | None = None
    peak_memory_bytes: int | None = None
    workspace_bytes: int | None = None
    relative_error: float | None = None
    tolerance: float | None = None
    fused: list[Fused] | None = None
    fusion: FusionReport | None = None
    graph: str | None = None
    tuning: Tuning | None = None
    modules: list[ModuleRow] = []
    proved: list[str] = []
    kernels: list[KernelRow] = []
    convs: list[ConvRow] = []
    primitives: list[Primitive] = []
    findings: list[Finding] = []
    warnings: list[str] = []
    notes: list[str] = []
    trace: str | None = None
    process_medians_us: list[float] = []  # `median_us` is the median of these.
    cpu_wait_shares: list[float] = []  # In each process, threads waited this long for a core.
    gpu_shared: bool | None = None  # Another process kept the GPU busy.
    disk_full: bool = False
    # Only the step of a loop has these. The mean is that with no profiler.
    mean_us: float | None = None
    breakdown: list[StepBreakdown] = []
    communication_us: float | None = None
    period: int | None = None  # A costly step comes once in this many.
    matmuls: list[MatmulRow] = []
    roofline: list[RooflineRow] = []
    ranges: list[Row] = []
    memory: Memory | None = None
    largest_batch: int | None = None  # This is an estimate, for a model that ran out of memory.

    @property
    def key(self) -> Key:
        """What identifies this case within a run, and matches it between runs."""
        return case_key(self.params, self.variant)

    @property
    def can_retry(self) -> bool:
        """Whether it failed for a passing cause, so that --resume measures it again."""
        return self.worker_lost or self.disk_full

    @property
    def depends_on_host(self) -> bool:
        """Whether a slower CPU would show in the median. It does unless the GPU is far behind."""
        return self.host_us is None or self.host_us > _HOST_MATTERS * (self.median_us or 0)

    @property
    def peak_bytes(self) -> int | None:
        """The peak memory. A loop has only `memory`, and an older run has none of that."""
        return self.memory.peak_bytes if self.memory else self.peak_memory_bytes

    @property
    def launches(self) -> float:
        """The number of kernels that one call runs."""
        return sum(row.calls for row in self.kernels)

    @property
    def flops(self) -> float | None:
        """The arithmetic of its convolutions, if the trace gives all of it."""
        counts = [row.flops for row in self.convs]
        return sum(filter(None, counts)) if counts and all(counts) else None

    @property
    def main_kernels(self) -> dict[str, str]:
        """The label of each pass's costliest maths kernel, or else of the costliest kernel."""
        if primitives := [p for p in self.primitives if p.name != "reorder"]:
            return {primitives[0].implementation: primitives[0].implementation}
        maths = [row for row in self.kernels if row.role in MATHS_ROLES - {Role.TRANSFORM}]
        by_role = {row.role: row for row in reversed(maths or self.kernels[:1])}
        inside = [f"{row.algorithm}: " for row in self.kernels if row.role == Role.TRANSFORM]
        prefix = inside[0] if inside else ""
        return {
            row.name: prefix + (f"ATen {row.label}" if row.library == "ATen" else row.label)
            for row in self.kernels
            if row in by_role.values()
        }

    def without_figures(self, status: Literal["skipped", "failed"], reason: str) -> "Case":
        """Returns this case as skipped or failed, with none of its measurements."""
        kept = ("params", "variant", "device", "device_name", "device_uuid", "node")
        return Case(status=status, reason=reason, **{name: getattr(self, name) for name in kept})


def cudnn_version(number: int) -> str:
    """Converts the number from `torch.backends.cudnn.version()` to text such as "9.19.0"."""
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def cudnn_number(version: str | None) -> int | None:
    """Converts a version back to the number that `torch.backends.cudnn.version()` gives."""
    if not (version and re.fullmatch(r"[0-9]+(\.[0-9]+){2}", version)):
        return None
    major, minor, patch = map(int, version.split("."))
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def case_key(params: Params, variant: str) -> Key:
    """Returns the `key` of the case with these parameters and this variant."""
    return frozenset(params.items()), variant


class Run(msgspec.Struct, kw_only=True):
    """The document in run.json."""

    format_version: int = FORMAT_VERSION
    scenario: str
    created: str
    complete: bool = False
    planned: int | None = None
    baseline: str = EAGER
    job: Job | None = None
    source_sha256: str | None = None
    notes: list[str] = []
    environment: Environment
    cases: list[Case] = []
    # A loop's run has one case for each rank. These repeat the figures of the slowest.
    step_us: float | None = None
    breakdown: list[StepBreakdown] = []
    findings: list[Finding] = []
    slowest_rank: int | None = None
    tuned_step_us: float | None = None
    tuning: ScriptTuning | None = None
    memory: Memory | None = None

    @property
    def is_loop(self) -> bool:
        """Whether its cases are steps of a user's loop, and not calls that fuseprof made."""
        return self.baseline == STEP

    def device_of(self, case: Case) -> str:
        """Returns the device that a case ran on, which can be the CPU in a run on a GPU."""
        return case.device or self.environment.device
