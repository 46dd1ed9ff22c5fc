"""How often `compare --fail-above 5` fails identical runs, and how often it catches slower ones.

    python benchmarks/gate.py cpu DIR
    python benchmarks/gate.py cuda DIR

Every run is the default `scenario conv_add_relu`. A slower run has a deeper chain, and is then
given the usual depth in its parameters, so that its cases match. Runs that DIR has are kept.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import permutations, product
from pathlib import Path
from statistics import median

import profiler

POOL, SLOWER_RUNS, LIMIT_PERCENT = 8, 4, 5
BESIDE_A_BUSY_PROCESS = {1, 4, 6}
DEPTH, SLOWER_DEPTH = 10, {"cpu": 13, "cuda": 11}
# The neighbour multiplies matrices on half of the cores.
BUSY = "import numpy\na = numpy.ones((1500, 1500))\nwhile True: a @ a"


def measure(folder: Path, device: str, depth: int, busy: bool) -> Path:
    """Makes one run, unless the folder holds it already."""
    file = folder / "run.json"
    if file.exists() and json.loads(file.read_text())["complete"]:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "profiler", "scenario", "conv_add_relu", f"--out={folder}"]
    start = time.monotonic()
    with ExitStack() as stack:
        if busy:
            threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1))}
            neighbour = subprocess.Popen([sys.executable, "-c", BUSY], env=os.environ | threads)
            stack.callback(stack.enter_context(neighbour).kill)
        options = [f"--device={device}", f"--set=depth={depth}"]
        subprocess.run([*command, *options], check=True, capture_output=True)
    run = json.loads(file.read_text())
    for case in run["cases"]:
        case["params"]["depth"] = DEPTH
    file.write_text(json.dumps(run))
    print(f"{folder.name}: {time.monotonic() - start:.0f} s", flush=True)
    return folder


def report(title: str, pairs: list[tuple[Path, Path]]) -> None:
    """Prints how many of these pairs, and of their rows, fail or are not conclusive."""
    results = [profiler.compare(a, b, fail_above=LIMIT_PERCENT).to_dict() for a, b in pairs]
    rows = [row for result in results for row in result["rows"]]
    print(
        f"{title}: {sum(result['failed'] for result in results)} of {len(pairs)} pairs fail. "
        f"Of {len(rows)} rows, {sum(row['fails'] for row in rows)} fail and "
        f"{sum(not row['conclusive'] for row in rows)} are not conclusive. "
        f"The median ratio is {median(row['ratio'] for row in rows):.3f}, "
        f"and the median noise {median(row['noise'] or 0 for row in rows):.1%}."
    )


def main(device: str, out: Path) -> None:
    """Measures the pool, with the slower runs spread through it, and compares every pair."""
    pool, slower = [], []
    for index in range(POOL):
        busy = device == "cpu" and index in BESIDE_A_BUSY_PROCESS
        pool.append(measure(out / f"{'busy' if busy else 'quiet'}-{index}", device, DEPTH, busy))
        if index % (POOL // SLOWER_RUNS) == 0:
            slower.append(measure(out / f"slower-{index}", device, SLOWER_DEPTH[device], False))
    quiet = [folder for folder in pool if folder.name.startswith("quiet")]
    report("Identical", list(permutations(pool, 2)))
    if quiet != pool:
        report("Identical and quiet", list(permutations(quiet, 2)))
    report("Slower", list(product(quiet, slower)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
