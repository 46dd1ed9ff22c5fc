"""How fast, and in how much memory, does `trace` read a large file? Needs Linux, no GPU.

Grows a real trace to the given size, then runs each reader as a whole process.
Run it as `python -m benchmarks.reading`. It exits with 1 if a target is missed.
HolisticTraceAnalysis is measured if it is installed, here or in the interpreter given by --hta.
"""

import argparse
import gzip
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import DEVNULL
from typing import NamedTuple

SEED = (
    Path(__file__).parents[1] / "tests/data/recorded/h100_resnet50_train_amp_nchw.pt.trace.json.gz"
)
SMALL = SEED.with_name("h100_chain_script_c8_h244_k3_nchw.pt.trace.json.gz")

JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
TB_LOADER = """
import os, sys, tempfile
from torch_tb_profiler.profiler.data import RunProfileData
assert RunProfileData.parse("worker", 0, sys.argv[1], tempfile.mkdtemp(dir=os.getcwd())).has_kernel
"""
HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis({0: sys.argv[1]}, os.path.dirname(sys.argv[1]))
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


class Cost(NamedTuple):
    """What one reader took, and what it printed."""

    seconds: float
    megabytes: float
    output: bytes


def grow(file: Path, megabytes: int) -> int:
    """Repeat the seed's events with later times and fresh ids. Returns the number of copies."""
    head, key, rest = gzip.decompress(SEED.read_bytes()).partition(b'"traceEvents": [')
    events, end, tail = rest.rpartition(b"]")
    parts = re.split(rb'((?:"ts"|"External id"|"correlation"|"id"): )(\d+)', events.rstrip())
    numbers = list(map(int, parts[2::3]))
    copies = round(megabytes * 1e6 / len(events))
    with file.open("wb") as out:
        out.write(head + key)
        for copy in range(copies):
            parts[2::3] = [b"%d" % (number + copy * 10**7) for number in numbers]
            out.write((b"," if copy else b"") + b"".join(parts))
        out.write(end + tail)
    return copies


def cost(command: list[str], folder: Path, runs: int) -> Cost:
    """The median time of `runs` runs. Memory is watched in one more, as watching takes time."""
    peak = 0
    with subprocess.Popen(command, cwd=folder, stdout=DEVNULL, stderr=DEVNULL) as watched:
        while watched.poll() is None:
            peak = max(peak, memory(watched.pid))
            time.sleep(0.01)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True)
        times.append(time.perf_counter() - start)
        if done.returncode:
            sys.exit(done.stderr.decode())
    return Cost(median(times), peak / 1e6, done.stdout)


def memory(pid: int) -> int:
    """The bytes that a process and its descendants hold, with shared pages counted once."""
    try:
        own = re.findall(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
    except OSError:  # The process has just ended.
        return 0
    return 1024 * sum(map(int, own)) + sum(map(memory, children))


def ours(file: Path, by: str, form: str = "json") -> list[str]:
    """Returns the fuseprof command that prints one table of the file."""
    return [sys.executable, "-m", "profiler", "trace", str(file), "--by", by, "--format", form]


def measure(folder: Path, hta_python: str, large: int, runs: int) -> dict[str, bool]:
    """Prints each reader's time and memory, and returns whether each target is met."""

    def row(name: str, command: list[str], times: int = runs) -> Cost:
        result = cost(command, folder, times)
        print(f"| {name} | {result.seconds:.2f} s | {result.megabytes:,.0f} MB |", flush=True)
        return result

    print("| reader | time | peak memory |\n|---|---|---|")
    targets = {
        "a small trace in 0.5 s": row("a small trace", ours(SMALL, "kernel", "table")).seconds < 0.5
    }
    file = folder / "grown.pt.trace.json"
    copies, size = grow(file, 200), file.stat().st_size / 1e6
    kernel = row(f"--by kernel, {size:.0f} MB", ours(file, "kernel"))
    conv = row(f"--by conv, {size:.0f} MB", ours(file, "conv"))
    [seed] = json.loads(cost(ours(SEED, "conv"), folder, 1).output)["traces"]
    [grown] = json.loads(conv.output)["traces"]
    targets["the grown trace's table is the seed's, multiplied"] = all(
        abs(big[key] / (copies * small[key]) - 1) < 1e-9
        for small, big in zip(seed["rows"], grown["rows"], strict=True)
        for key in ("calls", "total_us", "flops")
    )
    targets["memory under the file's size"] = max(kernel.megabytes, conv.megabytes) < size

    others = [("json.load", sys.executable, JSON_LOAD, kernel, 3)]
    others.append(("torch-tb-profiler's loader", sys.executable, TB_LOADER, conv, 10))
    if subprocess.run([hta_python, "-c", "import hta"], capture_output=True).returncode == 0:
        others.append(("HolisticTraceAnalysis", hta_python, HTA, conv, 10))
    else:
        print("| HolisticTraceAnalysis | not installed | |")
    for name, python, code, mine, wanted in others:
        gain = row(name, [python, "-c", code, str(file)]).seconds / mine.seconds
        targets[f"{wanted}× as fast as {name}: {gain:.1f}×"] = gain >= wanted

    if large:
        factor = grow(file, large) / copies
        big = row(f"--by conv, {file.stat().st_size / 1e6:,.0f} MB", ours(file, "conv"))
        growth = big.seconds / conv.seconds, big.megabytes / conv.megabytes
        name = (
            f"a file {factor:.1f}× as large: {growth[0]:.1f}× the time, {growth[1]:.1f}× the memory"
        )
        targets[name] = max(growth) <= factor
    return targets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--large", type=int, default=2000, metavar="MB", help="0 leaves it out")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(Path(scratch), options.hta, options.large, options.runs)
    for target, met in results.items():
        print("met:   " if met else "MISSED:", target)
    sys.exit(not all(results.values()))
