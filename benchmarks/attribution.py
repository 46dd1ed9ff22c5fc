"""Does every kernel have an owner, and what do counters cost? Needs a GPU and torchvision.

Run it as `python -m benchmarks.attribution [PART…] [--keep DIR]`. It exits with 1 if a target is
missed. --rehearse runs small inputs on the CPU, to try the script itself.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import profiler
from profiler.explain.tables import UNATTRIBUTED

MODELS = ("resnet50", "convnext_tiny", "vit_b_16")
LEAST_ATTRIBUTED, MOST_APART, MOST_COUNTERS_S = 0.95, 0.1, 30
# Each layer comes with its options, and the limit of its costliest convolution kernel.
LAYERS = {
    "Conv2d(8, 8, 3, padding=1), ReLU()": ("--input=16x8x244x244", "idle tensor cores"),
    "Conv2d(256, 256, 3, padding=1)": (
        "--input=64x256x56x56 --dtype=float16 --layout=channels_last",
        "tensor cores",
    ),
    "Conv2d(96, 96, 7, padding=3, groups=96)": (
        "--input=64x96x56x56 --dtype=bfloat16",
        "instructions",
    ),
}


def measure(out: Path, *args: str) -> list[dict[str, Any]]:
    """Runs a measuring command, and returns its cases."""
    options = ["--format=json", "--max-time=0.2", "--processes=1", f"--out={out}"]
    command = [sys.executable, "-m", "profiler", *args, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    cases: list[dict[str, Any]] = json.loads(done.stdout)["cases"]
    return cases


def modules(runs: Path, rehearse: bool) -> bool:
    """Prints the share of each variant's time that has a module."""
    size = "--input=1x3x224x224" if rehearse else "--input=32x3x224x224"
    ways = {
        "variants": ["--variants=frozen,compile,cuda_graph"],
        "tuned": ["--variants=eager", "--tune", *(["--budget=5"] if rehearse else [])],
    }

    def check(name: str, way: str) -> bool:
        shares = []
        for case in measure(runs / f"{name}-{way}", "model", name, size, *ways[way]):
            shares.append(sum(it["share"] for it in case["modules"] if it["name"] != UNATTRIBUTED))
            found = f"{shares[-1]:.1%} has a module. {case['reason'] or ''}"
            print(f"{name}, {case['variant']}: {found}", flush=True)
        return min(shares) >= LEAST_ATTRIBUTED

    # Shares are not timings, so the models can compile and tune side by side.
    with ThreadPoolExecutor(1 if rehearse else len(MODELS) * len(ways)) as pool:
        jobs = [pool.submit(check, name, way) for way in ways for name in MODELS]
    return all(job.result() for job in jobs)


def graphs(runs: Path, rehearse: bool) -> bool:
    """Prints how far each top-level module's time under a CUDA graph is from eager's."""
    device, batch, met = "cpu" if rehearse else "cuda", 1 if rehearse else 32, True
    for name in MODELS:
        model = import_module("torchvision.models").get_model(name).to(device)
        x = torch.randn(batch, 3, 224, 224, device=device)
        variants, out = ["eager", "cuda_graph"], runs / f"{name}-graph"
        eager, graph = Counter[str](), Counter[str]()
        result = profiler.profile(model, x, variants=variants, max_time=0.2, out=out).to_dict()
        for totals, case in zip((eager, graph), result["cases"], strict=True):
            for row in case["modules"]:
                totals[row["name"].partition(".")[0]] += row["total_us"]
        apart = {module: abs(graph[module] / time_us - 1) for module, time_us in eager.items()}
        worst = max(apart, key=apart.__getitem__)
        print(f"{name}: under cuda_graph, {worst} is the furthest from eager: {apart[worst]:.1%}.")
        met &= apart[worst] <= MOST_APART
    return met


def flops(runs: Path, rehearse: bool) -> bool:
    """Prints the FLOPs of products and attention in a training step, beside torch's own count."""
    device, met = "cpu" if rehearse else "cuda", True
    for name in MODELS:
        model = import_module("torchvision.models").get_model(name).to(device)
        x = torch.ones(2, 3, 224, 224, device=device)
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        counts = counter.get_flop_counts()["Global"]
        theirs = sum(count for op, count in counts.items() if "convolution" not in str(op))
        with torch.profiler.profile(record_shapes=True) as recording:
            model(x).sum().backward()
        rows = profiler.read_trace(recording, by="matmul").to_dict()["rows"]
        ours = sum(row["flops"] for row in rows if "for_cpu" not in row["op"])
        print(f"{name}: {ours:,} FLOPs, and {theirs:,} by torch.")
        met &= ours == theirs
    return met


def counters(runs: Path, rehearse: bool) -> bool:
    """Prints the limit that --counters names for each layer, and the time that it adds."""
    met = True
    for index, layer in enumerate([*LAYERS][: 1 if rehearse else None]):
        options, expected = LAYERS[layer]
        seconds = []
        for extra in ([], ["--counters"]):
            start, out = time.monotonic(), runs / f"layer-{index}{''.join(extra)}"
            [case] = measure(out, "layer", layer, *options.split(), "--variants=eager", *extra)
            seconds.append(time.monotonic() - start)
        found = (row["counters"] for row in case["kernels"] if row["role"] == "forward")
        limit = (next(found, None) or {}).get("limit")
        print(f"{layer}: {limit}, in {seconds[1] - seconds[0]:.0f} s more.", *case["warnings"])
        met &= limit == expected and seconds[1] - seconds[0] < MOST_COUNTERS_S
    return met


if __name__ == "__main__":
    parts = {part.__name__: part for part in (flops, counters, modules, graphs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    parser.add_argument("--rehearse", action="store_true")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = chosen.keep or Path(scratch)
        results = [parts[name](folder, chosen.rehearse) for name in chosen.parts or parts]
    if chosen.rehearse:
        print("A rehearsal on the CPU. Its figures say nothing about the targets.")
    else:
        print("Every target is met." if all(results) else "A target is missed.")
        sys.exit(not all(results))
