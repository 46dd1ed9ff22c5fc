"""Compares tuned models with the expert's recipe, in float16. `benchmarks.models` runs this.

The recipe, the search and the emitted file each get a process of their own, and the first two start
with empty caches. The calls are then timed in turns, while every other process waits.
"""

import json
import os
import runpy
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

import profiler
from benchmarks.sharing import own_clock, take_turns
from benchmarks.unet import UNet
from profiler.tuning.rewrites import layout
from profiler.tuning.runtime import program

NAMES = ["resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "unet"]
MAX_SLOWDOWN, RESNET_LEAD, MEAN_LEAD, MAX_COMPILES = 1.03, 1.1, 1.15, 4
_TURNS, _BLOCK_S = 7, 0.04

_calls: dict[str, Callable[[], Any]] = {}  # Each worker keeps what it has built in here.


class ModelCase(NamedTuple):
    """A model at one batch size, and the folder for its caches and its emitted file."""

    name: str
    batch: int
    folder: Path


def _build(case: ModelCase, cache: str) -> tuple[torch.nn.Module, Tensor]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(case.folder / cache)
    os.environ["TRITON_CACHE_DIR"] = str(case.folder / cache / "triton")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if case.name == "unet":
        model, shape = UNet(), (min(case.batch, 8), 3, 512, 512)
    elif case.name.startswith("convnext"):
        model, shape = import_module("timm").create_model(case.name), (case.batch, 3, 224, 224)
    else:
        model = import_module("torchvision.models").get_model(case.name)
        shape = (case.batch, 3, 224, 224)
    return model.eval().half().cuda(), torch.randn(shape).half().cuda()


def _reserved_mb() -> float:
    """Returns the most that the process holds on the card during a call, graph pools included."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _calls["fast"]()
    return torch.cuda.max_memory_reserved() / 1e6


def _compile_recipe(case: ModelCase) -> dict[str, float]:
    model, x = _build(case, "recipe_cache")
    model(x)
    start = own_clock()
    take_turns(case.folder.parent / "card.lock")
    import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    x = x.to(memory_format=torch.channels_last)
    converted = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    compiled = torch.compile(converted, mode="reduce-overhead")
    _calls["fast"] = lambda: compiled(x).clone()
    for _ in range(3):
        _calls["fast"]()
    torch.cuda.synchronize()
    return {"seconds": own_clock() - start, "memory_mb": _reserved_mb()}


def _tune(case: ModelCase) -> dict[str, Any]:
    model, x = _build(case, "tuned_cache")
    model(x)
    start = own_clock()
    take_turns(case.folder.parent / "card.lock")
    tuned = profiler.tune(model, x)
    seconds = own_clock() - start
    _calls.update(fast=lambda: tuned(x), eager=lambda: model(x))
    tuned.save(case.folder / "tuned.py")
    (case.folder / "report.json").write_text(json.dumps(tuned.report.to_dict()))
    return tuned.report.to_dict() | {"seconds": seconds}


def _start_file(case: ModelCase) -> dict[str, float]:
    model, x = _build(case, "tuned_cache")
    start = perf_counter()
    fast = runpy.run_path(str(case.folder / "tuned.py"))["apply"](model, x)
    _calls["fast"] = lambda: fast(x)
    fast(x)
    torch.cuda.synchronize()
    seconds = perf_counter() - start
    misses = import_module("torch._dynamo.utils").counters["inductor"]["fxgraph_cache_miss"]
    return {"seconds": seconds, "compiles": misses, "memory_mb": _reserved_mb()}


def _time_us(name: str, wait_for_each: bool = False) -> float:
    call, count = _calls[name], 0
    call()
    torch.cuda.synchronize()
    start = perf_counter()
    while perf_counter() - start < _BLOCK_S:
        for _ in range(20):
            call()
            if wait_for_each:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        count += 20
    return 1e6 * (perf_counter() - start) / count


def _worker(stack: ExitStack) -> ProcessPoolExecutor:
    return stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))


def compare_with_recipe(cases: Sequence[ModelCase]) -> bool:
    """Builds these cases side by side, times them one by one, and says if all meet the targets."""
    met, leads = True, []
    with ExitStack() as stack:
        workers = [[_worker(stack) for _ in range(3)] for _ in cases]
        jobs = []
        for case, (for_recipe, for_search, for_file) in zip(cases, workers, strict=True):
            case.folder.mkdir(parents=True)
            for_file.submit(_worker_ready)
            jobs.append((for_recipe.submit(_compile_recipe, case), for_search.submit(_tune, case)))
        searches = {search: index for index, (_, search) in enumerate(jobs)}
        starts = {
            searches[done]: workers[searches[done]][2].submit(_start_file, cases[searches[done]])
            for done in as_completed(searches)
        }
        built = [(recipe.result(), search.result()) for recipe, search in jobs]
        started = [starts[index].result() for index in range(len(cases))]
        for case, sides, (recipe, search), start in zip(
            cases, workers, built, started, strict=True
        ):
            turns = [[it.submit(_time_us, "fast").result() for it in sides] for _ in range(_TURNS)]
            recipe_us, tuned_us, file_us = map(median, zip(*turns, strict=True))
            alone_us = [it.submit(_time_us, "fast", True).result() for it in sides[:2]]
            eager_us = sides[1].submit(_time_us, "eager").result()
            print(
                f"{case.name}, batch {case.batch}: eager {eager_us:.0f} µs, recipe "
                f"{recipe_us:.0f}, tuned {tuned_us:.0f} ({recipe_us / tuned_us:.2f}×), file "
                f"{file_us:.0f}; waiting "
                f"for each call {alone_us[0]:.0f} and {alone_us[1]:.0f}. Recipe compiled in "
                f"{recipe['seconds']:.0f} s, tuned in {search['seconds']:.0f} s, file started in "
                f"{start['seconds']:.1f} s with {start['compiles']} compiles. Memory "
                f"{recipe['memory_mb']:.0f} and {start['memory_mb']:.0f} MB. "
                f"{', '.join(search['rewrites'])}.",
                flush=True,
            )
            lead = RESNET_LEAD if case[:2] == ("resnet50", 64) else 1 / MAX_SLOWDOWN
            met &= recipe_us / max(tuned_us, file_us) >= lead and not start["compiles"]
            met &= search["seconds"] <= MAX_COMPILES * recipe["seconds"]
            leads += [recipe_us / tuned_us] if case.batch == 64 else []
    if len(leads) == len(NAMES):
        print(f"At batch 64, the geometric mean over the recipe is {geometric_mean(leads):.3f}×.")
        met &= geometric_mean(leads) >= MEAN_LEAD
    return met


def _worker_ready() -> None:
    """Makes a worker start, and import what every user's program would have imported."""
    import_module("torchvision")


def _outcomes_with_faults(case: ModelCase) -> tuple[set[str], set[str]]:
    model, x = _build(case, "cache")
    right = layout._transform_all_tensors

    def outcomes(is_spoilt: Callable[[dict[str, Any]], bool]) -> set[str]:
        tries = profiler.tune(model, x, budget=22).report.to_dict()["tries"]
        return {each["outcome"] for each in tries if is_spoilt(each)}

    apply = program.apply_call_rewrites
    program.apply_call_rewrites = lambda fn, rewrites, examples: apply(
        lambda *inputs: [1.2 * y for y in fn(*inputs)], rewrites, examples
    )
    on_calls = outcomes(lambda each: not each["layer"])
    program.apply_call_rewrites = apply
    layout._transform_all_tensors = lambda layer, transform: right(
        replace(layer, weight=layer.weight.roll(1, 0)), transform
    )
    return outcomes(lambda it: bool(it["layer"]) and "channels_last" in it["rewrites"]), on_calls


def catches_wrong_rewrites(folder: Path) -> bool:
    """Spoils the whole call, and then a layer's rewrite, in each model."""
    with ProcessPoolExecutor(len(NAMES), get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(pool.map(_outcomes_with_faults, [ModelCase(it, 2, folder) for it in NAMES]))
    for name, (on_layers, on_calls) in zip(NAMES, results, strict=True):
        print(f"{name}: spoilt layers were {sorted(on_layers)}, spoilt calls {sorted(on_calls)}")
    # Where the output underflows, a plan meets the rescaled check only if it is about to win.
    return all(layers == {"wrong"} == calls - {"slower"} for layers, calls in results)
