"""What does tuning gain over eager mode, an expert's torch.compile and an earlier release?

Run it as `python -m benchmarks.tuning [GROUP…] [--jobs N] [--earlier DIR]`, on a GPU with
torchvision, timm and transformers. Each side of each case has a process of its own. --jobs of them
search and compile side by side, and are then timed one by one while the others wait.

The results replace their rows in results/tuning.jsonl, from which `benchmarks.tuning_tables` makes
the tables of docs/benchmarks.md. It exits with 1 if a side fails or a target is missed.
"""

import argparse
import fcntl
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import profiler
from benchmarks.tuning_cases import CASES, Case
from benchmarks.tuning_tables import RESULTS, Row, read_rows, write_rows

ROOT = Path(__file__).parents[1]
SIDES = ["tuned", "expert", "earlier"]
MAX_SLOWDOWN, MAX_EXTRA_US = 1.05, 60  # These are against the earlier release.
SHARE_OF_EXPERT = {"latency": 0.8, "SegFormer-B0": 0.97}
_BLOCKS, _BLOCK_S = 9, 0.03


def build(case: Case) -> tuple[nn.Module, Tensor]:
    """Returns the model and its input, which are the same in every process."""
    torch.manual_seed(0)
    dtype = torch.float32 if case.training else case.dtype
    model, x = case.make().train(case.training), torch.randn(case.shape)
    layout = torch.channels_last if case.channels_last else torch.preserve_format
    return model.to("cuda", dtype, memory_format=layout), x.to("cuda", dtype, memory_format=layout)  # type: ignore[call-overload]


def call_of(case: Case, model: Any, x: Tensor, copies_output: bool = False) -> Callable[[], object]:
    """Returns a call as a user writes it. A training step has no optimiser."""
    upstream: list[Tensor] = []

    def infer() -> object:
        y = model(x)
        return getattr(y, "logits", y).clone() if copies_output else y

    def step() -> None:
        model.zero_grad()
        with torch.autocast("cuda", case.dtype):
            y = model(x)
        if not upstream:
            upstream.append(torch.randn_like(y))
        y.backward(upstream[0])

    return step if case.training else infer


def as_expert(case: Case, model: nn.Module, x: Tensor) -> Callable[[], object]:
    """Returns a compiled call with channels last, cudnn.benchmark and CUDA graphs.

    For inference it also freezes the weights, and copies the output out of its graph.
    """
    torch.backends.cudnn.benchmark = True
    config: Any = import_module("torch._inductor.config")
    config.freezing = not case.training
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim()):
        model, x = model.to(memory_format=layout), x.to(memory_format=layout)  # type: ignore[call-overload]
    return call_of(case, torch.compile(model, mode="reduce-overhead"), x, copies_output=True)


def tuned_calls(case: Case, side: str, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the calls to time, and what the search found. An earlier release's file is timed."""
    model, x = build(case)
    with torch.autocast("cuda", case.dtype, enabled=case.training):
        tuned = profiler.tune(model, x, backward=case.training)
        report = tuned.report.to_dict()
        (folder / "report.json").write_text(json.dumps(report))
        if tuned.gain and side == "earlier":
            tuned.save(folder / "tuned.py")
            del tuned
            tuned = runpy.run_path(str(folder / "tuned.py"))["apply"](model, x)
    steps = [step.split()[0] for layer in report["layers"] for step in layer["rewrites"]]
    found = {key: report.get(key) for key in ("weights_us", "untried")}
    found |= {
        "search_s": round(report["seconds"]),
        "rewrites": sorted({*steps, *report["rewrites"]}),
    }
    eager = {"eager": call_of(case, model, x)} if side == "tuned" else {}
    return {side: call_of(case, tuned, x), **eager}, found


def time_us(call: Callable[[], object]) -> float:
    """Returns the median of several blocks of calls in a row."""

    def block_s(count: int) -> float:
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (perf_counter() - start) / count

    count = max(round(_BLOCK_S / block_s(3)), 2)
    return round(1e6 * median(block_s(count) for _ in range(_BLOCKS)), 1)


def measure(case: Case, side: str, folder: Path) -> None:
    """Prepares one side of a case, waits until no other process works, and writes its rows."""
    with (folder.parent / "busy.lock").open("a") as busy:
        fcntl.flock(busy, fcntl.LOCK_SH)
        torch.set_grad_enabled(case.training)
        calls, found = (
            ({side: as_expert(case, *build(case))}, {})
            if side == "expert"
            else tuned_calls(case, side, folder)
        )
        for call in [*calls.values()] * 4:
            call()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        fcntl.flock(busy, fcntl.LOCK_EX)
        setup = {
            "card": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),
            "triton": import_module("triton").__version__,
        }
        name = {"group": case.group, "case": case.name, "input": "×".join(map(str, case.shape))}
        rows = [
            {
                **name,
                "dtype": str(case.dtype).removeprefix("torch."),
                "side": key,
                "time_us": time_us(call),
                **(found if key == side else {}),
                **setup,
            }
            for key, call in calls.items()
        ]
        (folder / "rows.json").write_text(json.dumps(rows))


def run_wave(jobs: Sequence[tuple[int, str]], scratch: Path, earlier: Path | None) -> list[Row]:
    """Runs these sides of these cases at once, each with empty caches."""
    started = []
    for number, side in jobs:
        (folder := scratch / f"{number}-{side}").mkdir()
        paths = [
            *([earlier] if side == "earlier" else []),
            ROOT,
            os.environ.get("PYTHONPATH", ROOT),
        ]
        variables = os.environ | {
            "FUSEPROF_CARD_LOCK": str(scratch / "card.lock"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
        }
        command = [
            sys.executable,
            "-P",
            "-m",
            "benchmarks.tuning",
            "--one",
            str(number),
            side,
            str(folder),
        ]
        with (folder / "log").open("w") as log:
            started.append(
                (folder, subprocess.Popen(command, env=variables, stdout=log, stderr=log))
            )
    rows = []
    for folder, process in started:
        if process.wait():
            print(f"{folder.name} failed:\n{(folder / 'log').read_text()[-1500:]}", flush=True)
        else:
            rows += json.loads((folder / "rows.json").read_text())
    return rows


def meets_targets(rows: Sequence[Row]) -> bool:
    """Prints each case's times, and returns whether none misses a target."""
    met = True
    for group, name, shape in dict.fromkeys((it["group"], it["case"], it["input"]) for it in rows):
        times = {
            it["side"]: it["time_us"]
            for it in rows
            if (it["group"], it["case"], it["input"]) == (group, name, shape)
        }
        limits = [MAX_SLOWDOWN * times["earlier"] + MAX_EXTRA_US] if "earlier" in times else []
        if (share := SHARE_OF_EXPERT.get(group) or SHARE_OF_EXPERT.get(name)) and "expert" in times:
            limits.append(times["expert"] / share)
        is_met = "tuned" in times and all(times["tuned"] <= limit for limit in limits)
        print(f"{group}, {name}, {shape}: {times}{'' if is_met else ' misses its target'}")
        met &= is_met
    return met


def main() -> bool:
    """Returns whether every side ran, and every target is met."""
    groups = [*dict.fromkeys(case.group for case in CASES)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(groups)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work at a time")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument(
        "--earlier", type=Path, help="a folder with an earlier release's `profiler`"
    )
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and the reports")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        measure(CASES[int(options.one[0])], options.one[1], Path(options.one[2]))
        return True
    if unknown := set(options.groups) - set(groups):
        parser.error(f"there is no group {min(unknown)}")
    sides = [side for side in options.sides if side != "earlier" or options.earlier]
    numbers = [n for n, case in enumerate(CASES) if case.group in (options.groups or groups)]
    jobs, rows = [(number, side) for number in numbers for side in sides], []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        for at in range(0, len(jobs), options.jobs):
            rows += run_wave(
                jobs[at : at + options.jobs], folder, options.earlier and options.earlier.resolve()
            )
            write_rows([*read_rows(), *rows])
    print(f"The rows are in {RESULTS}.")
    return meets_targets(rows) and sum(row["side"] != "eager" for row in rows) == len(jobs)


if __name__ == "__main__":
    sys.exit(not main())
