"""Are sweeps quicker than the scripts that they replace, and is the gate right? Needs a GPU.

Each method runs as a whole process, start-up included, with an empty CUDA compilation cache.
Run it as `python -m benchmarks.sweep [PART…] [--keep DIR]`. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import cycle, product
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Any

Sets = list[dict[str, Any]]

SCENARIOS = Path(__file__).parents[1] / "scenarios"
SIZES, KERNELS, CHANNELS = (100, 244, 512), (3, 5, 7, 9, 11), (3, 7, 8)
LAYOUTS = ("channels_last", "contiguous")
GPU_BOUND = 0.9  # Kernels run for at least this share of a GPU-bound median.
DEEPER = """
_build = scenario.build
def deeper(p, device):
    return _build(dataclasses.replace(p, depth=p.depth * 11 // 10), device)
scenario = dataclasses.replace(scenario, build=deeper)
"""


def chains(whole: bool = False) -> Sets:
    """The grid, or 18 cases: every size, channel count and layout, with the kernels in turn."""
    rest = list(product(SIZES, CHANNELS, LAYOUTS))
    pairs = product(rest, KERNELS) if whole else zip(rest, cycle(KERNELS))
    return [
        {"batch": 16, "size": size, "kernel": k, "channels": c, "depth": 100, "layout": layout}
        for (size, c, layout), k in pairs
    ]


def depthwise_shapes(count: int) -> Sets:
    """A seeded sample in which each value of each axis comes equally often."""
    axes = {
        "batch": [1, 8, 16, 32, 64, 128],
        "channels": [32, 64, 128, 256, 512, 1024],
        "size": [112, 56, 28, 14, 7],
        "stride": [1, 2],
        "kernel": [1, 3],
    }
    chance = random.Random(0)
    while True:
        columns = [chance.sample((values * count)[:count], count) for values in axes.values()]
        rows = sorted(set(zip(*columns, strict=True)))
        if len(rows) == count and (128, 1024, 112) not in [row[:3] for row in rows]:
            return [dict(zip(axes, row, strict=True)) for row in rows]


def timed(*arguments: str, allowed: tuple[int, ...] = (0,)) -> tuple[float, int, Any]:
    """Runs Python with these arguments, and returns its time, its exit status and its JSON."""
    with tempfile.TemporaryDirectory() as cache:
        start = perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"CUDA_CACHE_PATH": cache},
            capture_output=True,
            text=True,
        )
        seconds = perf_counter() - start
    if done.returncode not in allowed:
        sys.exit(done.stderr)
    return seconds, done.returncode, json.loads(done.stdout)


def ours(name: str, sets: Sets, out: Path, extra: str = "") -> tuple[float, list[dict[str, Any]]]:
    """The built-in scenario, with these sets as its grid. A failed case ends the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"{name}.py")
        narrowing = f"import dataclasses\nscenario = dataclasses.replace(scenario, grid={sets})\n"
        file.write_text((SCENARIOS / file.name).read_text() + narrowing + extra)
        options = ["--sweep", "--device=cuda", "--format=json", f"--out={out}"]
        seconds, _, run = timed("-m", "profiler", "scenario", str(file), *options)
    size = sum(path.stat().st_size for path in out.iterdir()) / 1e6
    card = run["environment"]["device_name"]
    print(f"{name}: {len(run['cases'])} cases on {card} in {seconds:.1f} s and {size:.1f} MB")
    return seconds, run["cases"]


def race(name: str, sets: Sets, out: Path, allowed: float, passes: dict[str, Any]) -> bool:
    """Returns whether fuseprof's sweep takes at most `allowed` times as long as the original's."""
    script = str(Path(__file__).with_name("original_methods.py"))
    their_seconds, _, times = timed(script, name, json.dumps(sets))
    seconds, cases = ours(name, [params | passes for params in sets], out)
    theirs = [time for row in times for time in row]
    (out / "original.json").write_text(json.dumps(theirs))
    print(f"  The original took {their_seconds:.1f} s: a ratio of {seconds / their_seconds:.2f}")
    ratios = [
        case["median_us"] / time
        for case, time in zip(cases, theirs, strict=True)
        if case["device_time_us"] >= GPU_BOUND * case["median_us"] > case["host_us"]
    ]
    print(
        f"  {len(ratios)} GPU-bound medians are {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%} "
        f"from its times, {geometric_mean(ratios) - 1:+.1%} on average"
    )
    close = name != "conv_add_relu" or all(abs(ratio - 1) <= 0.03 for ratio in ratios)
    return close and seconds <= allowed * their_seconds


def gate(folder: Path) -> bool:
    """Two like runs must pass at 5%, and 10% more depth under the same name must not."""
    for name, extra in (("sample", ""), ("again", ""), ("deeper", DEEPER)):
        if not (folder / name).exists():
            ours("conv_add_relu", chains(), folder / name, extra)
    statuses = []
    for name in ("again", "deeper"):
        runs = [str(folder / "sample"), str(folder / name), "--fail-above=5", "--format=json"]
        _, status, result = timed("-m", "profiler", "compare", *runs, allowed=(0, 1))
        alarms = sum(row["fails"] for row in result["rows"])
        print(f"  {name}: geometric mean {result['geomean_ratio']:.4f}, {alarms} alarms")
        statuses.append(status)
    return statuses == [0, 1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="of sample, grid, depthwise and gate")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    parser.add_argument("--shapes", type=int, default=60, help="how many depthwise shapes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.keep or Path(scratch)
        passes = {"pass": ["forward", "forward_backward"]}
        shapes = depthwise_shapes(options.shapes)
        parts = {
            "sample": lambda: race("conv_add_relu", chains(), runs / "sample", 0.5, {}),
            "grid": lambda: bool(ours("conv_add_relu", chains(whole=True), runs / "grid")),
            "depthwise": lambda: race("depthwise", shapes, runs / "depthwise", 1, passes),
            "gate": lambda: gate(runs),
        }
        results = [parts[name]() for name in options.parts or parts]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
