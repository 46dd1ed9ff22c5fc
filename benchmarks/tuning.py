"""What does tuning gain over eager mode, an expert's torch.compile and an earlier release?

Run it as `python -m benchmarks.tuning [PATTERN…] [--jobs N] [--earlier DIR] [--keep DIR]`, on a GPU
with torchvision, timm, transformers and diffusers. A pattern such as `models/*` or
`*/U-Net/*/expert` picks sides by GROUP/CASE/INPUT/SIDE.

Each side has a process and cores of its own, and starts with empty caches. --jobs of them run at a
time, and all but one are paused whenever that one times something. An earlier release's search
takes no such turns, so run that side with one job, and --keep what it finds.

The results replace their rows in results/tuning.jsonl, from which `benchmarks.tuning_tables` makes
the tables of docs/benchmarks.md. It exits with 1 if a side fails or a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatchcase
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from benchmarks.tuning_cases import CASES
from benchmarks.tuning_tables import RESULTS, Row, read_rows, write_rows
from benchmarks.turns import leave

ROOT = Path(__file__).parents[1]
SIDES = ["tuned", "earlier", "expert"]
MAX_SLOWDOWN, MAX_EXTRA_US = 1.05, 60  # These are against the earlier release.
MAX_MEMORY_RATIO = 1.05  # A training step may hold this many times the expert's memory.
LEAST_GAIN_AT_BATCH_1 = 0.8  # These gains are over the expert.
LEAST_GAINS = {
    "models": {
        "SegFormer-B0": 0.97,
        "VAE decoder": 1.5,
        "Upscaler": 1.4,
        "3-d U-Net": 1.3,
        "HiFi-GAN": 2.3,
        "RegNetY-1.6GF": 2.2,
        "U-Net": 1.8,
    },
    "training": {"HiFi-GAN": 1.6, "VAE decoder": 1.3, "3-d U-Net": 1.35, "ResNet-50": 1.05},
}


class Job(NamedTuple):
    """One side of one case. `source` is the folder from which it imports `profiler`."""

    number: int
    side: str
    folder: Path
    source: Path

    def run(self, cores: Sequence[int]) -> list[Row]:
        """Runs `benchmarks.tuning_sides` on these cores, and shows its log if it fails."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (rows := self.folder / "rows.json").unlink(missing_ok=True)
        paths = self.source, ROOT, os.environ.get("PYTHONPATH", ROOT)
        variables = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache"),
            "TRITON_CACHE_DIR": str(self.folder / "cache/triton"),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
        }
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-P", "-m"]
        command += ["benchmarks.tuning_sides", str(self.number), self.side, str(self.folder)]
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, process_group=0
            )
        leave(self.folder.parent, process.pid, has_failed=process.wait() != 0)
        if not rows.exists():
            print(f"{self.folder.name} failed:\n{(self.folder / 'log').read_text()[-1500:]}")
        return json.loads(rows.read_text()) if rows.exists() else []


def run_all(jobs: Sequence[Job], at_once: int) -> list[Row]:
    """Returns the jobs' rows, which are also stored as they come."""
    cores, free = sorted(os.sched_getaffinity(0)), SimpleQueue[list[int]]()
    for slot in range(at_once):
        free.put(cores[slot % len(cores) :: at_once])

    def run(job: Job) -> list[Row]:
        rows = job.run(own := free.get())
        free.put(own)
        return rows

    rows: list[Row] = []
    with ThreadPoolExecutor(at_once) as pool:
        for done in as_completed([pool.submit(run, job) for job in jobs]):
            write_rows([*read_rows(), *done.result()])
            rows += done.result()
    return rows


def meets_targets(rows: Sequence[Row]) -> bool:
    """Prints each case's times, and returns whether none misses a target."""
    met = True
    for group, name, shape in dict.fromkeys((it["group"], it["case"], it["input"]) for it in rows):
        sides = {
            it["side"]: it
            for it in rows
            if (it["group"], it["case"], it["input"]) == (group, name, shape)
        }
        times = {side: row["time_us"] for side, row in sides.items()}
        limits = [MAX_SLOWDOWN * times["earlier"] + MAX_EXTRA_US] if "earlier" in times else []
        gain = LEAST_GAIN_AT_BATCH_1 if group == "latency" else LEAST_GAINS.get(group, {}).get(name)
        if gain and "expert" in times:
            limits.append(times["expert"] / gain)
        is_met = "tuned" in times and all(times["tuned"] <= limit for limit in limits)
        if is_met and group == "training" and "expert" in sides:
            ours, theirs = (sides[it]["reserved_bytes"] for it in ("tuned", "expert"))
            is_met = ours <= MAX_MEMORY_RATIO * theirs
        print(f"{group}, {name}, {shape}: {times}{'' if is_met else ' misses its target'}")
        met &= is_met
    return met


def main() -> bool:
    """Returns whether every side ran, and every target is met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work at a time")
    parser.add_argument(
        "--earlier", type=Path, help="a folder with an earlier release's `profiler`"
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder for the searches and traces, which a later run reuses"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        sources = {side: options.earlier if side == "earlier" else ROOT for side in SIDES}
        jobs = [
            Job(number, side, folder / f"{number}-{side}", source.resolve())
            for number, case in enumerate(CASES)
            for side, source in sources.items()
            if source
            if any(
                fnmatchcase(f"{case.group}/{case.name}/{case.input}/{side}", pattern)
                for pattern in options.patterns
            )
        ]
        if not jobs:
            parser.error("no side matches these patterns")
        # A training step's search takes longest, so those start first.
        rows = run_all(sorted(jobs, key=lambda job: not CASES[job.number].training), options.jobs)
    print(f"The rows are in {RESULTS}.")
    return meets_targets(rows) and sum(row["side"] != "eager" for row in rows) == len(jobs)


if __name__ == "__main__":
    sys.exit(not main())
