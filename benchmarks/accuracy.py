"""Are fuseprof's figures right? Needs a GPU, and takes about six minutes.

Medians are held against plain_timer.py in fresh processes, with each variant measured both first
and last in its worker. Kernel totals are held against key_averages() on the same capture.
Run it as `python -m benchmarks.accuracy`. It exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median
from typing import Any

CASES: dict[str, dict[str, Any]] = {
    "GPU-bound": {"channels": 8, "size": 244, "kernel": 3, "layout": "contiguous"},
    "GPU-bound, 7 channels": {"channels": 7, "size": 244, "kernel": 7, "layout": "channels_last"},
    "launch-bound": {"channels": 3, "size": 100, "kernel": 3, "layout": "channels_last"},
}  # fmt: skip
BETWEEN = ["frozen", "script_functional", "cudnn_fused", "cuda_graph"]
ORDERS = [["eager", *BETWEEN, "script"], ["script", *BETWEEN, "eager"]]


def run_json(*arguments: str) -> Any:
    """Runs Python with these arguments, and parses what it prints."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def check_medians(scratch: Path) -> bool:
    """Prints fuseprof's medians beside the plain script's, and returns whether they agree."""
    plain: dict[tuple[str, str], list[float]] = {}
    ours: dict[tuple[str, str, str], float] = {}
    jobs = [(name, order) for name in CASES for order in ORDERS]
    for index, (name, order) in enumerate(jobs):
        # In turn with fuseprof, so that both meet the same drift.
        for variant in ("eager", "script"):
            script = str(Path(__file__).with_name("plain_timer.py"))
            medians = run_json(script, variant, json.dumps(list(CASES.values())))
            for case, value in zip(CASES, medians, strict=True):
                plain.setdefault((case, variant), []).append(value)
        values = [f"--set={key}={value}" for key, value in CASES[name].items()]
        options = [
            "--device=cuda",
            f"--variants={','.join(order)}",
            f"--out={scratch / str(index)}",
        ]
        run = run_json(
            "-m", "profiler", "scenario", "conv_add_relu", "--format=json", *values, *options
        )
        ours[name, order[0], "first"] = run["cases"][0]["median_us"]
        ours[name, order[-1], "last"] = run["cases"][-1]["median_us"]

    print(json.dumps(run["environment"]))
    print(
        "| case | variant | measured | fuseprof µs | plain µs (least to most) | apart | allowed |"
    )
    print("|---|---|---|---|---|---|---|")
    met = True
    for (name, variant, place), value in sorted(ours.items()):
        runs = plain[name, variant]
        middle, least, most = median(runs), min(runs), max(runs)
        allowed = (most - least) / middle if name == "launch-bound" else 0.02
        met &= abs(value / middle - 1) <= allowed
        print(
            f"| {name} | {variant} | {place} | {value:.0f} | {middle:.0f} ({least:.0f} to "
            f"{most:.0f}) | {value / middle - 1:+.1%} | {allowed:.1%} |"
        )
    return met


def check_kernels(scratch: Path) -> bool:
    """Returns whether each kernel's total is that of key_averages() on the same trace."""
    import torch

    from profiler.backends import all_backends, variants_of
    from profiler.backends.interface import Target
    from profiler.explain.tables import kernel_rows
    from profiler.measure.collectors.trace import TRACED_STEPS, record_trace
    from profiler.trace.reader import read_trace
    from profiler.workload.building import build_workload
    from profiler.workload.sources.scenario_file import find_scenario, load_scenario

    loaded, device = load_scenario(find_scenario("conv_add_relu")), torch.device("cuda", 0)
    file, errors = scratch / "capture.json.gz", []
    torch.set_grad_enabled(False)
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    for params in CASES.values():
        for variant in map(variants_of(loaded.scenario).__getitem__, ORDERS[0]):
            workload = build_workload(loaded.scenario, variant, params, device)
            call = all_backends()[variant.run_as].prepare(workload, Target(device)).call
            for _ in range(5):
                call()
            theirs = {
                row.key: row.self_device_time_total
                for row in record_trace(call, device, file, TRACED_STEPS, call).key_averages()
                if row.device_type == torch.autograd.DeviceType.CUDA and not row.is_user_annotation
            }
            ours = {row.name: row.total_us for row in kernel_rows(read_trace(file))}
            if not ours or ours.keys() != theirs.keys():
                print(f"The kernels differ: {ours.keys() ^ theirs.keys()}")
                return False
            errors += [abs(ours[name] / theirs[name] - 1) for name in ours]
    print(f"{len(errors)} kernel totals against key_averages(): at worst {max(errors):.4%} apart")
    return bool(max(errors) <= 0.01)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = [check_medians(Path(folder)), check_kernels(Path(folder))]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
