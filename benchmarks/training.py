"""What does tuning gain in training, and does the model still learn the same? Needs a GPU.

Run it as `python -m benchmarks.training [PART…] [--jobs N] [--cases N…]`. Each model has a process
of its own, and --jobs of them compile side by side and take turns to time. A layer's step is so
short that any other process would disturb it, so the layers run one by one.
It exits with 1 if a target is missed.
--rehearse runs tiny cases on the CPU, to try the script itself.
"""

import argparse
import copy
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, mean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import profiler
from benchmarks.large_kernel_net import large_kernel_net
from benchmarks.sharing import count_as_busy, own_clock, take_turns
from benchmarks.unet import UNet
from profiler.tuning.timing import quick_seconds, race

MODELS = {"resnet50": 0.97, "mobilenet_v2": 0.97, "convnext_tiny": 0.97, "unet": 0.97, "large": 2}
GRID_SAMPLE, LEAST_GRID_MEAN = 30, 1.5
# An eager step on a smaller input takes about as long as the host needs to launch it.
GPU_BOUND_ELEMENTS = 25_000_000
STEPS, SEEDS, FIRST_STEPS, ROUNDING = 200, 5, 3, 2e-3


class LayerCase(NamedTuple):
    """A layer as its source code, its input, and the gain that it must reach."""

    text: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float16
    least_gain: float = 1
    autotune: bool = False


LAYERS = [
    LayerCase(
        "Conv2d(128, 128, 31, 1, 15, groups=128, bias=False)", (64, 128, 56, 56), least_gain=15
    ),
    LayerCase("Conv3d(3, 1152, (2,16,16), (2,16,16))", (4096, 3, 2, 16, 16), torch.bfloat16, 4),
    LayerCase(
        "Conv1d(12288, 12288, 4, groups=12288, bias=False)", (1, 12288, 16384), torch.bfloat16, 3
    ),
    LayerCase("Conv1d(32, 32, 2, dilation=256)", (8, 32, 110250), torch.float32),
    LayerCase("Conv1d(768, 768, 31, padding=15, groups=768)", (32, 768, 1000)),
    LayerCase("Conv2d(3, 128, 3, 1, 1)", (10, 3, 256, 256), torch.float32),
    LayerCase("ConvTranspose1d(64, 32, 4, 2, 1)", (1, 64, 40000), torch.float32),
    LayerCase("Conv2d(384, 384, 31, 1, 15, groups=384, bias=False)", (64, 384, 256, 31)),
]


def grid_cases() -> list[LayerCase]:
    """Returns a seeded sample of the depthwise scenario's GPU-bound cases, with its flags."""
    axes = (
        (1, 8, 16, 32, 64, 128),
        (32, 64, 128, 256, 512, 1024),
        (112, 56, 28, 14, 7),
        (1, 2),
        (1, 3),
    )
    cases = [
        LayerCase(
            f"Conv2d({c}, {c}, {k}, {s}, {k // 2}, groups={c}, bias=False)",
            (n, c, h, h),
            autotune=True,
        )
        for n, c, h, s, k in product(*axes)
        if n * c * h * h >= GPU_BOUND_ELEMENTS and (n, c, h) != (128, 1024, 112)
    ]
    return random.Random(0).sample(cases, GRID_SAMPLE)


def _step(module: Any, x: Tensor, autocast: bool = False) -> Callable[[], None]:
    """Returns a step as a user writes it, with no optimiser."""
    upstream: list[Tensor] = []

    def step() -> None:
        module.zero_grad()
        x.grad = None
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            y = module(x)
        upstream.extend([] if upstream else [torch.randn_like(y)])
        y.backward(upstream[0])

    return step


def _race_us(steps: Sequence[Callable[[], None]], device: torch.device) -> list[float]:
    known_s = [quick_seconds(step, device) for step in steps]
    return [1e6 * each.median_s for each in race(steps, known_s, device, lambda _: True)]


def _describe(report: dict[str, Any]) -> str:
    wrong = sum(each["outcome"] in ("wrong", "failed") for each in report["tries"])
    tries = f"{wrong} of {len(report['tries'])} tries wrong or failed"
    if report["kept_original"]:
        return f"the original is kept; {tries}"
    changed = [row["rewrites"] for row in report["layers"] if row["rewrites"]]
    names = dict.fromkeys(steps[-1].split()[0] for steps in changed)
    memory = [(report[f"{it}_memory_bytes"] or 0) / 1e6 for it in ("original", "tuned")]
    return (
        f"{len(changed)} passes by {', '.join([*names, *report['rewrites']]) or 'nothing'}; memory "
        f"{memory[0]:.0f} → {memory[1]:.0f} MB; error {report['relative_error']:.1g} against "
        f"{report['reference']}; {tries}"
    )


def tune_layer(case: LayerCase, device: torch.device) -> float:
    """Prints and returns a layer's gain over eager, in the forward pass and both gradients."""
    torch.backends.cudnn.benchmark = case.autotune
    layer, shape = eval(case.text, vars(nn)).to(device, case.dtype), case.shape
    if device.type == "cpu":
        layer, shape = nn.Conv2d(2, 2, 3, groups=2), (2, 2, 8, 8)
    x = torch.randn(shape, device=device, dtype=layer.weight.dtype, requires_grad=True)
    tuned = profiler.tune(layer, x, backward=True)
    steps = [_step(module, x) for module in (layer, tuned)]
    for step in steps:
        step()
    eager_us, tuned_us = _race_us(steps, device)
    report = tuned.report.to_dict()
    passes_us = [sum(row[key] for row in report["layers"]) for key in ("original_us", "tuned_us")]
    alone = "the passes alone {:.0f} → {:.0f} µs; ".format(*passes_us) if report["layers"] else ""
    print(
        f"{case.text} on {'x'.join(map(str, shape))}: {eager_us:.0f} → {tuned_us:.0f} µs, "
        f"{eager_us / tuned_us:.2f}×, in {report['seconds']:.0f} s; {alone}{_describe(report)}",
        flush=True,
    )
    # Where the original was kept, both ran the same kernels. Any gap is noise or the wrapper.
    return eager_us / tuned_us if tuned.gain else 1


def _model(name: str, device: torch.device) -> tuple[Any, Tensor]:
    torch.manual_seed(0)
    if device.type == "cpu":
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 8, 8)
    makers: dict[str, Any] = {"unet": UNet, "large": large_kernel_net}
    makers["convnext_tiny"] = lambda: import_module("timm").create_model(name)
    model = makers.get(name, lambda: import_module("torchvision.models").get_model(name))()
    shape = (8, 3, 512, 512) if name == "unet" else (64, 3, 224, 224)
    return model.to(device), torch.randn(shape, device=device)


def tune_model(name: str, device: torch.device, lock: Path) -> float:
    """Prints and returns a model's gain over the recipe, in a step under bfloat16 autocast."""
    take_turns(lock)
    wait_for_the_others = count_as_busy(lock.with_suffix(".busy"))
    model, x = _model(name, device)
    with torch.autocast(device.type, torch.bfloat16):
        tuned = profiler.tune(model, x, backward=True)
    report = tuned.report.to_dict()
    print(
        f"{name}: tuned in {report['seconds']:.0f} s; {_describe(report)}",
        *report["notes"],
        flush=True,
    )
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    start_s, recipe = own_clock(), torch.compile(last, mode="reduce-overhead")
    steps = [
        _step(model, x, True),
        _step(recipe, x.to(memory_format=torch.channels_last), True),
        _step(tuned, x, True),
    ]
    for step in steps * 3:
        step()
    compile_s = own_clock() - start_s
    wait_for_the_others()
    eager_us, recipe_us, tuned_us = _race_us(steps, device)
    print(
        f"{name}: eager {eager_us:.0f} µs, recipe {recipe_us:.0f}, tuned {tuned_us:.0f} "
        f"({recipe_us / tuned_us:.2f}×). The recipe and the first steps took {compile_s:.0f} s.",
        flush=True,
    )
    return float(recipe_us / tuned_us)


def _small_net() -> nn.Sequential:
    def block(kernel: int) -> list[nn.Module]:
        mix = nn.Conv2d(32, 32, kernel, padding=kernel // 2, groups=32)
        return [mix, nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1), nn.GELU()]

    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10)
    return nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *block(21), *block(3), *head)


def _losses(module: Any, seed: int, device: torch.device) -> list[float]:
    """Trains a module to tell which of ten coarse patterns is hidden in a noisy image."""
    batch, size, count = (8, 4, 6) if device.type == "cpu" else (64, 32, STEPS)
    torch.manual_seed(seed)
    patterns = nn.functional.interpolate(torch.randn(10, 3, 2, 2, device=device), size)
    optimiser, losses = torch.optim.SGD(module.parameters(), 0.02, 0.9), []
    for _ in range(count):
        labels = torch.randint(10, (batch,), device=device)
        x = 0.1 * patterns[labels] + torch.randn(batch, 3, size, size, device=device)
        optimiser.zero_grad()
        losses.append(nn.functional.cross_entropy(module(x), labels))
        losses[-1].backward()
        optimiser.step()
    found: list[float] = torch.stack(losses).tolist()
    return found


def learns_alike(device: torch.device, lock: Path) -> bool:
    """Trains a small network, tuned and as written, from the same seeds."""
    take_turns(lock)
    net = _small_net().to(device)
    x = torch.randn((8, 3, 4, 4) if device.type == "cpu" else (64, 3, 32, 32), device=device)
    tuned = profiler.tune(net, x, backward=True)
    apart, ends = 0.0, []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        twin = _small_net().to(device)
        tuned.load_state_dict(twin.state_dict())
        theirs, ours = (_losses(module, seed, device) for module in (twin, tuned))
        apart = max(apart, *(abs(ours[n] / theirs[n] - 1) for n in range(FIRST_STEPS)))
        ends.append([mean(each[-20:]) for each in (theirs, ours)])
    as_written, when_tuned = zip(*ends, strict=True)
    print(
        f"The first losses are within {apart:.1g}. From {theirs[0]:.2f}, the last 20 steps' are "
        f"{mean(as_written):.4f} ± {stdev(as_written):.4f} as written, and {mean(when_tuned):.4f} "
        f"± {stdev(when_tuned):.4f} tuned: {_describe(tuned.report.to_dict())}",
        flush=True,
    )
    is_same = abs(mean(when_tuned) - mean(as_written)) <= stdev(as_written)
    return bool(tuned.gain) and apart <= ROUNDING and is_same


def _in_processes(jobs: Sequence[Callable[[], Any]], count: int) -> list[Any]:
    with ProcessPoolExecutor(count, get_context("spawn"), max_tasks_per_child=1) as pool:
        return [future.result() for future in [*map(pool.submit, jobs)]]


def run_part(part: str, numbers: list[int], count: int, device: torch.device, lock: Path) -> bool:
    """Returns whether the numbered cases meet their targets. With no numbers, all cases run."""

    def chosen(cases: Iterable[Any]) -> list[Any]:
        return [case for n, case in enumerate(cases, 1) if n in numbers or not numbers]

    if part == "learning":
        return all(_in_processes([partial(learns_alike, device, lock)], 1))
    if part == "models":
        names = chosen(MODELS)
        gains = _in_processes([partial(tune_model, name, device, lock) for name in names], count)
        return all(gain >= MODELS[name] for gain, name in zip(gains, names, strict=True))
    cases = chosen(LAYERS if part == "layers" else grid_cases())
    gains = [tune_layer(case, device) for case in cases]
    mean_gain = geometric_mean(gains)
    print(f"{part}, {len(gains)} cases: geometric mean {mean_gain:.2f}×, least {min(gains):.2f}×")
    met = all(gain >= case.least_gain for gain, case in zip(gains, cases, strict=True))
    is_whole_grid = part == "grid" and len(cases) == GRID_SAMPLE
    return met and (not is_whole_grid or mean_gain >= LEAST_GRID_MEAN)


if __name__ == "__main__":
    parts = {"layers": len(LAYERS), "grid": GRID_SAMPLE, "models": len(MODELS), "learning": 1}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to tune at a time")
    parser.add_argument("--cases", type=int, nargs="+", default=[], help="case numbers, from 1")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    for part in options.parts or parts:
        if not all(1 <= number <= parts[part] for number in options.cases):
            parser.error(f"the part {part} has cases 1 to {parts[part]}; choose among those")
    where = torch.device("cpu" if options.rehearse else "cuda:0")
    with tempfile.TemporaryDirectory() as scratch:
        card = Path(scratch, "card.lock")
        only = [1] if options.rehearse else options.cases
        results = [run_part(it, only, options.jobs, where, card) for it in options.parts or parts]
    if options.rehearse:
        print("A rehearsal on the CPU. Its figures say nothing about the targets.")
    else:
        verdict = "No case that ran misses its own target." if only else "Every target is met."
        print(verdict if all(results) else "A target is missed.")
        sys.exit(not all(results))
