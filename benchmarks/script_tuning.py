"""How much faster does `fuseprof run --tune` make four unchanged scripts, and at what cost?

Run it as `python -m benchmarks.script_tuning [NAME…] [--keep DIR]`. It needs a GPU, torchvision,
Lightning, transformers and diffusers, and exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

import profiler
from benchmarks.frameworks import PROGRAMS, own_step_us
from benchmarks.networks import hifigan, vae_decoder

MAX_ERROR, MAX_COST = 0.05, 1.3


class Script(NamedTuple):
    """A script, the size that it takes by default, and its model with an input of that size."""

    file: str
    steps: int
    size: int
    least_gain: float
    training: bool
    alone: Callable[[int], tuple[Any, tuple[int, ...]]]


def _convnext(batch: int) -> tuple[Any, tuple[int, ...]]:
    library = import_module("transformers")
    return library.ConvNextModel(library.ConvNextConfig()), (batch, 3, 224, 224)


def _decoder(size: int) -> tuple[Any, tuple[int, ...]]:
    return vae_decoder(), (2, 4, size, size)


def _resnet(batch: int) -> tuple[Any, tuple[int, ...]]:
    return import_module("torchvision.models").resnet50(), (batch, 3, 224, 224)


def _vocoder(frames: int) -> tuple[Any, tuple[int, ...]]:
    return hifigan(), (8, frames, 80)


SCRIPTS = {
    "lightning": Script("lightning_resnet.py", 300, 128, 1.7, True, _resnet),
    "trainer": Script("trainer_convnext.py", 300, 128, 1.4, True, _convnext),
    "vae": Script("decode_latents.py", 300, 64, 2, False, _decoder),
    "vocoder": Script("serve_vocoder.py", 600, 600, 2.5, False, _vocoder),
}


def tune_alone(script: Script, size: int) -> None:
    """Prints the seconds that `profiler.tune` takes on the script's model."""
    model, shape = script.alone(size)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float32 if script.training else torch.float16
    model, x = model.to(device, dtype), torch.randn(shape, device=device, dtype=dtype)
    start = perf_counter()
    with torch.autocast(device, torch.bfloat16, enabled=script.training):
        profiler.tune(model, x, backward=script.training)
    print(perf_counter() - start)


def check(name: str, runs: Path, size: int | None, alone: bool) -> bool:
    """Runs the script plainly, under --tune and under --plan. Each search has empty caches."""
    script, out = SCRIPTS[name], runs / name
    command = [PROGRAMS / script.file, script.steps, size or script.size]

    def timed(*arguments: object) -> tuple[float, float]:
        start = perf_counter()
        return own_step_us(*arguments, *command), perf_counter() - start

    def use_cache(label: str) -> None:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(runs / "caches" / f"{name}-{label}")

    use_cache("script")
    plain_us, plain_s = timed()
    after_us, tuning_s = timed("-m", "profiler", "run", "--tune", f"--out={out}")
    run = profiler.load_run(out)
    if not (run.tuned_step_us and (out / "plan.json").exists()):
        print(f"{name}: {run.to_dict()['tuning']['reason']}.", flush=True)
        return False
    planned_us, _ = timed("-m", "profiler", "run", f"--plan={out}/plan.json", f"--out={out}-plan")
    gain, error = plain_us / after_us, run.tuned_step_us / planned_us - 1
    print(
        f"{name} on {run.environment.device_name}: by its own clock {plain_us:.0f} µs plainly, "
        f"{after_us:.0f} after --tune ({gain:.2f}×), and {planned_us:.0f} under --plan. The page "
        f"says {run.tuned_step_us:.0f} ({error:+.1%}). --tune added {tuning_s - plain_s:.0f} s.",
        flush=True,
    )
    is_met = gain >= script.least_gain and abs(error) <= MAX_ERROR
    if alone:
        use_cache("alone")
        again = [sys.executable, "-m", __spec__.name, name, f"--size={command[2]}", "--only-alone"]
        alone_s = float(subprocess.check_output(again).split()[-1])
        print(f"{name}: profiler.tune alone takes {alone_s:.0f} s.", flush=True)
        is_met &= tuning_s - plain_s <= MAX_COST * alone_s
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(SCRIPTS)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    parser.add_argument("--size", type=int, help="the batch, or the latents' side, or the frames")
    parser.add_argument("--no-alone", action="store_true", help="do not time profiler.tune")
    parser.add_argument("--only-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_alone:
        tune_alone(SCRIPTS[options.names[0]], options.size)
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        runs = options.keep or Path(scratch)
        results = [
            check(it, runs, options.size, not options.no_alone) for it in options.names or SCRIPTS
        ]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
