"""Are a script's peak and parts right, and does the estimated largest batch just fit?

Run it as `python -m benchmarks.memory [--limit GB]`. It needs a GPU and torchvision, and exits with
1 if a target is missed. With a limit for each process, the checks run side by side.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

import torch

import profiler
from benchmarks import memory_job

BATCHES, STEPS = {"resnet50": 64, "UNet3d": 4}, 30
TOO_LARGE = {"resnet50": 2048, "UNet3d": 512}
MAX_ERROR, MAX_UNCLASSED, TOO_MUCH = 0.01, 0.05, 1.15
JOB = "-m", memory_job.__name__


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    """Runs Python, and keeps what it prints."""
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def check_parts(name: str, runs: Path) -> bool:
    """The peak must be torch's own, the weights' parts right, and little unclassed."""
    done = python("-m", "profiler", "run", f"--out={runs / name}", *JOB, name, BATCHES[name], STEPS)
    [line] = [it for it in done.stdout.splitlines() if it.startswith("truth ")] or [done.stderr]
    truth, run = json.loads(line.removeprefix("truth ")), profiler.load_run(runs / name)
    memory, peak = run.memory, truth.pop("peak")
    assert memory
    errors = {part: memory.largest_parts.get(part, 0) / size - 1 for part, size in truth.items()}
    unclassed = memory.parts.get("unclassed", 0) / memory.peak_bytes
    print(
        f"{name} on {run.environment.device_name}: a peak of {memory.peak_bytes:,} bytes, and "
        f"torch says {peak}. {', '.join(f'{part} {it:+.2%}' for part, it in errors.items())}, "
        f"unclassed {unclassed:.1%}. It grows by {memory.growth_bytes_per_step} bytes a step.",
        flush=True,
    )
    is_right = memory.peak_bytes == peak and max(map(abs, errors.values())) <= MAX_ERROR
    return is_right and unclassed < MAX_UNCLASSED and not memory.growth_bytes_per_step


def check_batch(name: str, runs: Path) -> bool:
    """The estimated batch must run in a fresh process, and one that is 15% larger must not."""
    shape = "x".join(map(str, [TOO_LARGE[name], *memory_job.MODELS[name][1]]))
    options = (
        f"--input={shape}",
        "--backward",
        "--variants=eager",
        f"--out={runs / f'{name}-batch'}",
    )
    python("-m", "profiler", "model", f"{memory_job.__file__}:{name}", *options)
    [case] = profiler.load_run(runs / f"{name}-batch").cases
    print(f"{name}: {case.reason}", flush=True)
    if not (batch := case.largest_batch):
        return False
    fits, more = (python(*JOB, name, it, 0) for it in (batch, ceil(TOO_MUCH * batch)))
    is_too_much = "OutOfMemoryError" in more.stderr
    print(
        f"{name}: {batch} {'fails' if fits.returncode else 'runs'}, and {ceil(TOO_MUCH * batch)} "
        f"{'runs out of memory' if is_too_much else 'does not run out of memory'}.",
        flush=True,
    )
    return not fits.returncode and is_too_much


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, metavar="GB", help="of the card, for each process")
    if limit := parser.parse_args().limit:
        share = 1e9 * limit / torch.cuda.get_device_properties().total_memory
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share:.4f}"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4 if limit else 1) as pool:
        checks = [(check, name) for check in (check_batch, check_parts) for name in BATCHES]
        results = [*pool.map(lambda it: it[0](it[1], Path(scratch)), checks)]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
