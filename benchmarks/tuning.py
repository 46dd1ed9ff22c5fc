"""What does tuning gain over eager mode, an expert's torch.compile and an earlier release?

Run it as `python -m benchmarks.tuning [PATTERN…] [--jobs N] [--earlier DIR] [--keep DIR]`, on a GPU
with torchvision, timm and transformers. A pattern such as `models/*` or `*/U-Net/*/expert` picks
sides by GROUP/CASE/INPUT/SIDE.

First the sides search, --jobs at a time, with empty caches and cores of their own. Then each starts
again from the file that its search wrote, so that cuDNN chooses its kernels on a quiet card, and is
timed while all the others wait.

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
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from benchmarks.tuning_cases import CASES
from benchmarks.tuning_tables import RESULTS, Row, read_rows, write_rows

ROOT = Path(__file__).parents[1]
SIDES = ["tuned", "earlier", "expert"]
MAX_SLOWDOWN, MAX_EXTRA_US = 1.05, 60  # These are against the earlier release.
SHARE_OF_EXPERT = {"latency": 0.8, "SegFormer-B0": 0.97}


class Job(NamedTuple):
    """One side of one case. `source` is the folder from which it imports `profiler`."""

    number: int
    side: str
    folder: Path
    source: Path

    @property
    def has_searched(self) -> bool:
        """Whether its folder holds a search's result."""
        return (self.folder / "report.json").exists()

    def start(self, task: str, cores: Sequence[int]) -> subprocess.Popen[str]:
        """Starts a process that runs `benchmarks.tuning_sides` on these cores."""
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = self.source, ROOT, os.environ.get("PYTHONPATH", ROOT)
        variables = os.environ | {
            "FUSEPROF_CARD_LOCK": str(self.folder.parent / "card.lock"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache"),
            "TRITON_CACHE_DIR": str(self.folder / "cache/triton"),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
        }
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-P", "-m"]
        command += ["benchmarks.tuning_sides", task, str(self.number), self.side, str(self.folder)]
        with (self.folder / "log").open("a") as log:
            pipe = subprocess.PIPE
            return subprocess.Popen(
                command, env=variables, stdin=pipe, stdout=pipe, stderr=log, text=True
            )

    def report_failure(self) -> None:
        """Prints the end of its log."""
        print(
            f"{self.folder.name} failed:\n{(self.folder / 'log').read_text()[-1500:]}", flush=True
        )


def search_all(jobs: Sequence[Job], at_once: int) -> None:
    """Runs the searches whose results are not there yet."""
    cores, free = sorted(os.sched_getaffinity(0)), SimpleQueue[list[int]]()
    for slot in range(at_once):
        free.put(cores[slot % len(cores) :: at_once])

    def search(job: Job) -> None:
        job.start("search", own := free.get()).communicate()
        free.put(own)
        if not job.has_searched:
            job.report_failure()

    with ThreadPoolExecutor(at_once) as pool:
        [*pool.map(search, (job for job in jobs if not job.has_searched))]


def measure_in_turns(jobs: Sequence[Job], traces: bool) -> list[Row]:
    """Has these sides prepare at once, and then times one after the other."""
    started = {job: job.start("measure", [*os.sched_getaffinity(0)]) for job in jobs}
    ready = {job: it for job, it in started.items() if it.stdout and "ready\n" in it.stdout}
    rows: list[Row] = []
    for job, process in started.items():
        assert process.stdin and process.stdout
        if job in ready:
            print(file=process.stdin, flush=True)
        if line := process.stdout.readline():
            rows += json.loads(line)
        else:
            job.report_failure()
    with ThreadPoolExecutor(len(jobs)) as pool:
        [*pool.map(lambda it: it.communicate("trace\n" if traces else "\n"), started.values())]
    return rows


def meets_targets(rows: Sequence[Row]) -> bool:
    """Prints each case's times, and returns whether none misses a target."""
    met = True
    for group, name, shape in dict.fromkeys((it["group"], it["case"], it["input"]) for it in rows):
        times = {
            it["side"]: it["time_us"]
            for it in rows
            if (it["group"], it["case"], it["input"]) == (group, name, shape)
        }
        limits = [MAX_SLOWDOWN * times["earlier"] + MAX_EXTRA_US] if "earlier" in times else []
        if (share := SHARE_OF_EXPERT.get(group) or SHARE_OF_EXPERT.get(name)) and "expert" in times:
            limits.append(times["expert"] / share)
        is_met = "tuned" in times and all(times["tuned"] <= limit for limit in limits)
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
        search_all(sorted(jobs, key=lambda job: not CASES[job.number].training), options.jobs)
        searched, rows = [job for job in jobs if job.has_searched], list[Row]()
        for at in range(0, len(searched), options.jobs):
            rows += measure_in_turns(searched[at : at + options.jobs], bool(options.keep))
            write_rows([*read_rows(), *rows])
    print(f"The rows are in {RESULTS}.")
    return meets_targets(rows) and sum(row["side"] != "eager" for row in rows) == len(jobs)


if __name__ == "__main__":
    sys.exit(not main())
