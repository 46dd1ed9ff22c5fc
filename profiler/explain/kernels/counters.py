"""Reads the hardware counters that Nsight Compute writes, and names what limits a kernel."""

import csv
from collections import defaultdict
from enum import StrEnum

import msgspec

from profiler.explain.kernels.names import function_name

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
# Each metric fills the field of `Counters` that it names, after a division by the number.
_METRICS = {
    "gpu__time_duration.sum": ("time_us", 1000),
    "dram__bytes_read.sum": ("read_bytes", 1),
    "dram__bytes_write.sum": ("written_bytes", 1),
    f"gpu__dram_throughput{_OF_PEAK}": ("memory", 100),
    f"lts__throughput{_OF_PEAK}": ("l2", 100),
    f"l1tex__throughput{_OF_PEAK}": ("l1", 100),
    f"sm__throughput{_OF_PEAK}": ("instructions", 100),
    f"sm__pipe_tensor_cycles_active{_OF_PEAK}": ("tensor_pipe", 100),
    "sm__warps_active.avg.pct_of_peak_sustained_active": ("occupancy", 100),
    "launch__waves_per_multiprocessor": ("waves", 1),
}
_BUSY = 0.7  # A unit that is this busy holds the kernel back.
_IN_USE = 0.05  # Kernels with no tensor instructions still show up to 1% in that pipe.
_FEW_WAVES = 0.5


class Limit(StrEnum):
    """What holds a kernel back."""

    TENSOR_CORES = "tensor cores"
    MEMORY = "memory"
    FEW_BLOCKS = "too few blocks"
    IDLE_TENSOR_CORES = "idle tensor cores"
    INSTRUCTIONS = "instructions"
    L2 = "L2 cache"
    L1 = "L1 cache"
    LATENCY = "latency"


class Counters(msgspec.Struct, frozen=True, kw_only=True):
    """The counters of one launch. Each unit's figure is a share of its peak."""

    limit: str | None = None
    time_us: float | None = None  # This is with an empty cache, and is no timing of the workload.
    read_bytes: float | None = None
    written_bytes: float | None = None
    memory: float | None = None
    l2: float | None = None
    l1: float | None = None
    instructions: float | None = None
    tensor_pipe: float | None = None
    occupancy: float | None = None
    waves: float | None = None

    @property
    def moved_bytes(self) -> float | None:
        """The bytes that went to and from the card's memory."""
        if self.read_bytes is None or self.written_bytes is None:
            return None
        return self.read_bytes + self.written_bytes


def metric_names(compute_major: int) -> list[str]:
    """Returns the metrics to ask for. Consumer Blackwell cards spell the memory's differently."""
    infix = "_op_" if compute_major >= 12 else "_"
    return [name.replace("dram__bytes_", f"dram__bytes{infix}") for name in _METRICS]


def parse_counters(log: str, card_name: str = "") -> list[tuple[str, Counters]]:
    """Returns each launch's function and counters, in order. A metric may be missing or `n/a`."""
    launches: dict[tuple[str | None, ...], dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        if (metric := (row.get("Metric Name") or "").replace("_op_", "_")) in _METRICS:
            field, divisor = _METRICS[metric]
            figures = launches[row.get("ID"), row.get("Kernel Name")]
            text = (row.get("Metric Value") or "").replace(",", "")
            if text.replace(".", "", 1).isdecimal():
                figures[field] = float(text) / divisor
    return [
        (function_name(name or ""), Counters(limit=_limit(figures, card_name), **figures))
        for (_, name), figures in launches.items()
    ]


def _limit(figures: dict[str, float], card_name: str) -> Limit | None:
    if not figures.keys() >= {"memory", "l2", "l1", "instructions", "tensor_pipe", "waves"}:
        return None
    # A GeForce card sums in float32 at half its pipe's rate, so there half is all that can be had.
    if figures["tensor_pipe"] >= _BUSY * (0.5 if "GeForce" in card_name else 1):
        return Limit.TENSOR_CORES
    if figures["memory"] >= _BUSY:
        return Limit.MEMORY
    if figures["waves"] < _FEW_WAVES:
        return Limit.FEW_BLOCKS
    if figures["tensor_pipe"] >= _IN_USE:
        return Limit.IDLE_TENSOR_CORES
    units = {Limit.INSTRUCTIONS: "instructions", Limit.L2: "l2", Limit.L1: "l1"}
    busiest = max(units, key=lambda limit: figures[units[limit]])
    return busiest if figures[units[busiest]] >= _BUSY else Limit.LATENCY
