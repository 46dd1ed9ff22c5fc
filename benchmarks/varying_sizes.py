"""How fast is a tuned model at sizes that it has never met, beside eager mode and torch.compile?

Run it as `python -m benchmarks.varying_sizes [NAME…] [--plans DIR]`. It needs a GPU, torchvision
and transformers, and exits with 1 if a target is missed. A plan that the folder has is not searched
for again. Each side is timed in a process of its own, since cuDNN remembers its plans.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

import profiler
from benchmarks.networks import hifigan, upscaler
from profiler.measure.timing import time_single_call

Shape = tuple[int, ...]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES, REPEATS, TURNS, MAX_STALL = 100, 3, 11, 3


class Case(NamedTuple):
    """A model, its smallest and largest input, and its least gain over both rivals."""

    make: Callable[[], Any]
    smallest: Shape
    largest: Shape
    least_gain: float
    training: bool = False
    on_repetition: bool = False  # The gain counts at each known size, and not by new sizes' median.


CASES = {
    "hifigan": Case(hifigan, (1, 200, 80), (1, 900, 80), 10),
    "upscaler": Case(upscaler, (1, 3, 200, 300), (1, 3, 400, 640), 3),
    "resnet50": Case(
        lambda: import_module("torchvision.models").resnet50(),
        (1, 3, 224, 224),
        (64, 3, 224, 224),
        1,
        on_repetition=True,
    ),
    "hifigan_training": Case(hifigan, (8, 32, 80), (8, 200, 80), 1, training=True),
}


def shapes_of(case: Case, count: int) -> list[Shape]:
    """Draws distinct shapes between the two examples, the same ones for each side."""
    chance, ends = random.Random(1), [*zip(case.smallest, case.largest, strict=True)]
    drawn = (tuple(chance.randint(*it) for it in ends) for _ in range(100 * count))
    return [*dict.fromkeys(drawn)][:count]


def run_side(case: Case, side: str, plan: Path, count: int) -> dict[str, Any]:
    """Searches for the plan, or times one side at each size: its first call, and its later ones."""
    dtype = torch.float32 if case.training or DEVICE.type == "cpu" else torch.float16
    model = case.make().to(DEVICE, dtype).train(case.training)
    ends = [torch.randn(it, device=DEVICE, dtype=dtype) for it in (case.smallest, case.largest)]
    casting = torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.training)
    torch.set_grad_enabled(case.training)
    with casting:
        if side == "search":
            profiler.tune(model, ends[0], also=ends[1:], backward=case.training).save(plan)
            return {}
        if side == "tuned":
            profiler.apply(model, plan, ends[1])

    def compiled() -> Any:
        fresh = case.make().to(DEVICE, dtype, memory_format=torch.channels_last)
        return torch.compile(fresh.train(case.training), dynamic=True)

    model = compiled() if side == "compile" else model
    has_rival = side == "tuned" and case.on_repetition
    rival = compiled() if has_rival else model

    def seconds(x: torch.Tensor, model: Any = model) -> float:
        def call() -> None:
            with casting:
                y = model(x)
            if case.training:
                y.float().square().mean().backward()

        return time_single_call(call, DEVICE).total_s

    for x in ends * REPEATS:
        for each in {model, rival}:
            seconds(x, each)
    shapes, graphs, held = shapes_of(case, count), _graphs(), torch.cuda.memory_allocated()
    inputs = (torch.randn(it, device=DEVICE, dtype=dtype) for it in shapes)
    times = [(seconds(x), min(seconds(x) for _ in range(REPEATS))) for x in inputs]
    new, known = zip(*times, strict=True)
    grown, gains = torch.cuda.memory_allocated() - held, []
    found = {"new": new, "known": known, "compiles": _graphs() - graphs, "grown": grown}
    for shape in shapes if has_rival else ():  # The host's speed drifts, so the two take turns.
        x = torch.randn(shape, device=DEVICE, dtype=dtype)
        turns = [(seconds(x, rival), seconds(x)) for _ in range(TURNS)]
        gains.append(median(theirs / ours for theirs, ours in turns))
    return found | {"gains": gains}


def _graphs() -> int:
    return int(import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"])


def check(name: str, plans: Path, count: int) -> bool:
    """Prints each side's figures, and returns whether the tuned one meets its targets."""
    case, found = CASES[name], {}
    for side in ["search"] * (not (plans / f"{name}.json").exists()) + [
        "eager",
        "compile",
        "tuned",
    ]:
        options = f"--plans={plans}", f"--sizes={count}", f"--side={side}"
        output = subprocess.check_output([sys.executable, "-m", __spec__.name, name, *options])
        if it := json.loads(output.splitlines()[-1]):
            found[side] = it
            print(
                f"{name}, {side}: {1e3 * median(it['new']):.2f} ms at a new size, "
                f"{1e3 * median(it['known']):.2f} at a known one; {it['compiles']} compiles, "
                f"{it['grown'] / 1e6:+.0f} MB.",
                flush=True,
            )
    ours = found.pop("tuned")
    gain = min(median(it["new"]) for it in found.values()) / median(ours["new"])
    stall = max(a / b for a, b in zip(ours["new"], ours["known"], strict=True))
    if case.on_repetition:
        gain = min(ours["gains"])
    print(f"{name}: {gain:.2f}× the rival. The worst first call takes {stall:.1f}× its later ones.")
    stalls = stall > MAX_STALL and case.least_gain > 1
    return bool(gain >= case.least_gain and not (ours["compiles"] or stalls))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--plans", type=Path, help="a folder that keeps the plans")
    parser.add_argument("--sizes", type=int, default=SIZES, help="how many sizes to time")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        [only] = given.names
        print(
            json.dumps(run_side(CASES[only], given.side, given.plans / f"{only}.json", given.sizes))
        )
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            check(it, given.plans or Path(scratch), given.sizes) for it in given.names or CASES
        ]
    print("Every target is met." if all(results) else "A target is missed.")
    sys.exit(not all(results))
