"""Does `fuseprof run` time an unchanged script rightly, and is its advice worth what it says?

Run it as `python -m benchmarks.scripts [PART…] [--keep DIR]`. It needs a GPU and torchvision, and
exits with 1 if a target is missed. Without a GPU it runs tiny loops, to try the script itself.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

LOOPS = Path(__file__).with_name("loops.py")
CODES = {"input_bound", "pageable_copies", "host_syncs", "recompiles", "cudnn_replanning"}
# Each cause has a loop with the fault, and the same loop after the advice has been followed.
CAUSES = {
    "input_bound": ("train --load-ms=40 --workers=0", "train --load-ms=40"),
    "host_syncs": ("train --statistics=each", "train --statistics=rarely --fused"),
    "pageable_copies": ("infer --pageable", "infer"),
    "cudnn_replanning": ("infer --widths=new", "infer --widths=padded"),
}
MAX_ANSWER_S, MAX_CLOCK_ERROR, MAX_COST_ERROR = 20, 0.02, 0.25
STEPS = {"train": 230, "infer": 700}  # These outlast the recording, and then time themselves.


@cache
def measure(runs: Path, loop: str, to_end: bool) -> tuple[dict[str, Any], dict[str, Any], float]:
    """Returns fuseprof's run, the script's own report, and the time after the first step."""
    kind, *flags = loop.split()
    out = runs / f"{loop.replace(' ', '')}-{to_end}"
    clock = Path(f"{out}.clock")
    ours = ["run", "--format=json", f"--out={out}", "--to-end" if to_end else "--stop"]
    flags += [f"--steps={STEPS[kind]}"] if to_end else []
    command = [sys.executable, "-m", "profiler", *ours, str(LOOPS), kind, str(clock), *flags]
    run = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    report = json.loads(clock.read_text())
    return run, report, time.time() - report["first_step_end"]


def causes_in(run: dict[str, Any]) -> list[str]:
    """Lists the run's findings about the loop."""
    return [finding["code"] for finding in run["findings"] if finding["code"] in CODES]


def check_clean(loop: str, runs: Path) -> bool:
    """A loop with no fault must have no such finding, and the step time of its own clock."""
    run, report, _ = measure(runs, loop, True)
    error = run["step_us"] / report["step_us"] - 1
    print(
        f"{loop}: {run['step_us']:.0f} µs, {error:+.1%} from its own clock; findings "
        f"{[finding['code'] for finding in run['findings']]}",
        flush=True,
    )
    return abs(error) <= MAX_CLOCK_ERROR and not causes_in(run)


def check_cause(code: str, runs: Path) -> bool:
    """The cause must come first, and following the advice must save what it said."""
    faulty, fixed = CAUSES[code]
    run, _, answer_s = measure(runs, faulty, False)
    first = (run["findings"] or [{"code": None, "cost_us": 0, "where": None}])[0]
    saved_us = run["cases"][0]["mean_us"] - measure(runs, fixed, True)[1]["step_us"]
    error = (first["cost_us"] or 0) / saved_us - 1
    print(
        f"{faulty}: {run['step_us']:.0f} µs; {first['code']} at {first['where']} in "
        f"{answer_s:.1f} s, costing {first['cost_us'] or 0:.0f} µs. The advice saved "
        f"{saved_us:.0f} µs ({error:+.0%}).",
        flush=True,
    )
    right = first["code"] == code and abs(error) <= MAX_COST_ERROR and answer_s < MAX_ANSWER_S
    return check_clean(fixed, runs) and right


def check_compiled(runs: Path) -> bool:
    """A compiled loop must be timed rightly, and answered as quickly as any."""
    run, _, answer_s = measure(runs, "train --compile --fused", False)
    print(f"The compiled loop was answered in {answer_s:.1f} s: {causes_in(run)}", flush=True)
    return check_clean("train --compile --fused", runs) and answer_s < MAX_ANSWER_S


def check_results(runs: Path) -> bool:
    """Under `run`, the trained weights must be those of a plain run."""
    clock, loop = runs / "plain.clock", "train --deterministic --workers=2"
    kind, *flags = loop.split()
    plain = [sys.executable, str(LOOPS), kind, str(clock), *flags, f"--steps={STEPS[kind]}"]
    with subprocess.Popen(plain):
        ours = measure(runs, loop, True)[1]["weights"]
    same = bool(ours == json.loads(clock.read_text())["weights"])
    print(f"The weights after `run` are {'the same as' if same else 'unlike'} a plain run's.")
    return same


if __name__ == "__main__":
    parts = {code: partial(check_cause, code) for code in CAUSES}
    parts |= {"compiled": partial(check_compiled), "results": partial(check_results)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = [parts[name](folder) for name in options.parts or parts]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
