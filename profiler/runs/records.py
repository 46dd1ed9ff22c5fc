"""What run.json holds. docs/formats.md describes each key.

Released run folders must always open: add fields with defaults, and never change or drop one.
"""

import re
from pathlib import PurePath
from typing import Literal

import msgspec

from profiler.explain.attribution.modules import ModuleRow
from profiler.explain.findings import Finding
from profiler.explain.fusion.groups import Fused
from profiler.explain.fusion.report import FusionReport
from profiler.explain.kernels.rules import MATHS_ROLES, Role
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.ops.onednn import Primitive
from profiler.explain.tables import KernelRow
from profiler.runs.tuning import Tuning
from profiler.version import FORMAT_VERSION

Value = bool | int | float | str
Params = dict[str, Value]
Key = tuple[frozenset[tuple[str, Value]], str]

EAGER, TUNED = "eager", "tuned"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """None leaves a value as torch, the scenario file or the pace of the run set it."""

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

    @property
    def tuned_variants(self) -> dict[str, str | None]:
        """Each with the lower precision that it may use."""
        lower = {f"{TUNED}_{self.allow}": self.allow} if self.allow else {}
        return {TUNED: None, **lower} if self.tune else {}


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What was asked for, which is all that resuming needs."""

    kind: Literal["scenario", "layer", "model"] = "scenario"
    source: str  # as on the command line, with a file's path in full
    inputs: str = ""
    values: dict[str, list[str]] = {}
    sweep: bool = False
    variants: list[str] = []
    settings: Settings = Settings()

    @property
    def name(self) -> str:
        return PurePath(self.source).stem if self.kind == "scenario" else self.kind


class Environment(msgspec.Struct, kw_only=True):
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
        return self.device != "cpu"

    @property
    def any_tf32(self) -> bool:
        return self.tf32 or self.tf32_matmul

    def facts(self) -> dict[str, Value | None]:
        """All that makes figures comparable. Which of two like cards ran is not part of it."""
        return msgspec.structs.asdict(self) | {"device": self.device.partition(":")[0]}


class Case(msgspec.Struct, kw_only=True):
    """Figures are for one call of the workload."""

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

    @property
    def key(self) -> Key:
        return case_key(self.params, self.variant)

    @property
    def launches(self) -> float:
        return sum(row.calls for row in self.kernels)

    @property
    def flops(self) -> float | None:
        """The arithmetic of its convolutions, if the trace gives all of it."""
        counts = [row.flops for row in self.convs]
        return sum(filter(None, counts)) if counts and all(counts) else None

    @property
    def main_kernels(self) -> dict[str, str]:
        """The costliest maths kernel of each pass, or else the costliest of all: name to label."""
        if primitives := [p for p in self.primitives if p.name != "reorder"]:
            return {primitives[0].implementation: primitives[0].implementation}
        maths = [row for row in self.kernels if row.role in MATHS_ROLES - {Role.TRANSFORM}]
        by_role = {row.role: row for row in reversed(maths or self.kernels[:1])}
        inside = [f"{row.algorithm}: " for row in self.kernels if row.role == Role.TRANSFORM]
        return {
            row.name: "".join(inside[:1]) + "ATen " * (row.library == "ATen") + row.label
            for row in self.kernels
            if row in by_role.values()
        }

    def without_figures(self, status: Literal["skipped", "failed"], reason: str) -> "Case":
        kept = ("params", "variant", "device", "device_name", "device_uuid", "node")
        return Case(status=status, reason=reason, **{name: getattr(self, name) for name in kept})


def cudnn_version(number: int) -> str:
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def cudnn_number(version: str | None) -> int | None:
    """As `torch.backends.cudnn.version()` gives it."""
    if not (version and re.fullmatch(r"[0-9]+(\.[0-9]+){2}", version)):
        return None
    major, minor, patch = map(int, version.split("."))
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def case_key(params: Params, variant: str) -> Key:
    return frozenset(params.items()), variant


class Run(msgspec.Struct, kw_only=True):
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

    def device_of(self, case: Case) -> str:
        return case.device or self.environment.device
