"""Is a package as fast as the tuned model, and how soon does it answer with torch alone?

Run it as `python -m benchmarks.packages [NAME…] [--plans DIR]`. It needs a GPU, torchvision and
transformers, and exits with 1 if a target is missed. A plan that the folder has is not searched for
again. GPU time is the sum over a call's kernels and copies.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import profiler
from benchmarks.package_user import gpu_time_us
from benchmarks.tuning_cases import CASES, Case
from benchmarks.tuning_sides import build

NAMES = ["MobileNetV2", "HiFi-GAN"]
MAX_SLOWDOWN, MAX_FIRST_ANSWER_S = 1.05, 2
MAX_ERROR_RATIO = 1.5  # Both errors are against float64, since float16 is itself up to 2% off.


@torch.no_grad()
def check(case: Case, folder: Path) -> bool:
    """Writes a model's package, has another process run it, and prints the figures."""
    model, x = build(case)
    # A fresh network's statistics let its output underflow, and then any package would be right.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(x)
    expected, plan = copy.deepcopy(model.eval()).double()(x.double()), folder / f"{case.name}.json"
    own_error = float((model(x) - expected).norm() / expected.norm())
    if not plan.exists():
        profiler.tune(model, x).save(plan)
    tuned: Any = profiler.apply(model, plan, x)
    tuned_us = gpu_time_us(lambda: tuned(x))
    tuned.save(package := folder / f"{case.name}.pt2")
    torch.save((x, expected), tensors := folder / f"{case.name}.pt")
    user = Path(__file__).with_name("package_user.py")
    found = json.loads(subprocess.check_output([sys.executable, "-P", user, package, tensors]))
    print(
        f"{case.name} on {torch.cuda.get_device_name()}: the tuned model takes {tuned_us:.0f} µs, "
        f"and its package {found['gpu_us']:.0f}. That answers in {found['first_s']:.2f} s, with a "
        f"relative error of {found['error']:.1e}, where eager mode's is {own_error:.1e}."
    )
    is_quick = found["gpu_us"] <= MAX_SLOWDOWN * tuned_us and found["first_s"] <= MAX_FIRST_ANSWER_S
    return bool(is_quick and found["error"] <= MAX_ERROR_RATIO * own_error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="of the tuning benchmark's models")
    parser.add_argument("--plans", type=Path, help="a folder that keeps the plans and packages")
    options = parser.parse_args()
    cases = {it.name: it for it in CASES if it.group == "models"}
    if unknown := {*options.names} - cases.keys():
        parser.error(f"there is no model {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        results = [check(cases[it], options.plans or Path(scratch)) for it in options.names]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
