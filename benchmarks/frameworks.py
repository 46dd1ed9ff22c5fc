"""Does `fuseprof run` time scripts under Lightning, Trainer and accelerate rightly, and then leave?

Run it as `python -m benchmarks.frameworks [NAME…] [--keep DIR]`. It needs a GPU, torchvision and
the three frameworks, and exits with 1 if a target is missed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import profiler
from profiler.explain.steps.breakdown import mean_parts

PROGRAMS = Path(__file__).parents[1] / "tests/data/programs"
COMMANDS: dict[str, list[object]] = {
    "lightning": [PROGRAMS / "lightning_resnet.py"],
    "trainer": [PROGRAMS / "trainer_convnext.py"],
    "accelerate": ["-m", "accelerate.commands.launch", PROGRAMS / "accelerate_resnet.py"],
}
MAX_ERROR, MIN_PASS_SHARE = 0.02, 0.1


def own_step_us(*arguments: object) -> float:
    """Runs Python, and returns the median of the last steps, as the script itself printed it."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    [milliseconds] = re.findall(r"^([\d.]+) ms a step$", done.stdout, re.M)
    return 1e3 * float(milliseconds)


def check(name: str, runs: Path) -> bool:
    """Both passes must show, and our step, the script's and that of a plain run must agree."""
    after_us = own_step_us("-m", "profiler", "run", f"--out={runs / name}", *COMMANDS[name])
    plain_us, run = own_step_us(*COMMANDS[name]), profiler.load_run(runs / name)
    assert run.step_us
    parts = mean_parts(run.breakdown)
    shares = {it: parts.get(it, 0) / sum(parts.values()) for it in ("forward", "backward")}
    errors = run.step_us / after_us - 1, after_us / plain_us - 1
    print(
        f"{name} on {run.environment.device_name}: {run.step_us:.0f} µs, {errors[0]:+.1%} from its "
        f"own clock. That read {after_us:.0f} µs after the answer, {errors[1]:+.1%} from a plain "
        f"run's {plain_us:.0f}. Forward {shares['forward']:.0%}, backward "
        f"{shares['backward']:.0%}.",
        flush=True,
    )
    return max(map(abs, errors)) <= MAX_ERROR and min(shares.values()) >= MIN_PASS_SHARE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(COMMANDS)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [check(name, options.keep or Path(scratch)) for name in options.names or COMMANDS]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
