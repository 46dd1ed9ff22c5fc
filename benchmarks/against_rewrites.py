"""Compares conv_add_relu's tuned chains with and without generated kernels, in one process.

`benchmarks.tuning` runs this. One search tries every rewrite. Its winner then races the best plan
that has no generated kernel, and `script`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from math import inf
from statistics import geometric_mean
from typing import Any

import torch

import profiler
from profiler.explain.ops.peaks import Peaks
from profiler.torch_compat import jit_cold_copy, jit_script
from profiler.trace.events import Card
from profiler.tuning.candidates import step_names
from profiler.tuning.rewrites.autotune import cudnn_benchmark
from profiler.tuning.rewrites.cuda_graph import cuda_graph
from profiler.tuning.runtime.drop_in import apply_plans
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.timing import quick_seconds, race

_SCENARIO = import_module("scenarios.conv_add_relu")
Params: Any = _SCENARIO.Params
LEAST_MEAN = 1.5
UNCOMPILED_S = 20  # A chain of 100 layers cannot be compiled in this time.
GRID = [
    Params(kernel=kernel, channels=channels, depth=100, layout=layout)
    for kernel, channels in product((3, 5, 7, 9, 11), (3, 7, 8))
    for layout in ("channels_last", "contiguous")
]
SAMPLE = [
    Params(kernel=3, channels=8, depth=100),
    Params(kernel=7, channels=7, depth=100, layout="channels_last"),
    Params(kernel=11, channels=3, depth=100, layout="channels_last"),
]
OTHER_SIZES = [
    other
    for p in SAMPLE
    for other in (replace(p, size=100), replace(p, size=512), replace(p, dtype="float16"))
]


def _chain(p: Any, rehearse: bool) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    p = replace(p, batch=1, size=12, depth=2) if rehearse else p
    workload = _SCENARIO.build(p, torch.device("cpu" if rehearse else "cuda"))
    return workload.fn, workload.inputs[0]


def race_us(chain: Any, x: torch.Tensor, others: Sequence[Any]) -> list[float]:
    """Times the scripted chain and the others in turns."""
    calls = [partial(fn, x) for fn in (jit_cold_copy(jit_script(chain)), *others)]
    for call in calls * 2:
        call()
    known_s = [quick_seconds(call, x.device) for call in calls]
    return [1e6 * each.median_s for each in race(calls, known_s, x.device, lambda _: True)]


def _roofline_us(p: Any, x: torch.Tensor) -> float:
    name = torch.cuda.get_device_name() if x.is_cuda else "CPU"
    roofline = Peaks().roofline(Card(0, name), p.dtype, tf32=True)
    floor = roofline.floor(2 * x.numel() * p.channels * p.kernel**2, 2 * x.nbytes, inf)
    return p.depth * floor.time_ns / 1e3 if floor else float("nan")


def _name(p: Any) -> str:
    return f"size {p.size}, kernel {p.kernel}, {p.channels} channels, {p.layout}, {p.dtype}"


@torch.no_grad()
def compare_case(p: Any, rehearse: bool) -> tuple[float, float]:
    """Prints one case, and returns its gains over the other rewrites and over `script`."""
    chain, x = _chain(p, rehearse)
    tuned = profiler.tune(chain, x, budget=UNCOMPILED_S)
    [plan], report = tuned._dispatcher.plans or [Plan()], tuned.report.to_dict()
    rival = plan._replace(
        layers=plan.layers_without_kernels, call_rewrites=(cudnn_benchmark, cuda_graph)
    )
    if plan.has_generated_kernels:
        without = apply_plans(chain.eval(), [x], {}, [rival])
        script_us, without_us, tuned_us = race_us(chain, x, [without, tuned])
    else:
        script_us, tuned_us = race_us(chain, x, [tuned])
        without_us = tuned_us
    steps = [", ".join(step_names(it)) for each in (plan, rival) for it in each.layers.values()]
    print(
        f"{_name(p)}: script {script_us:.0f} µs, without kernels {without_us:.0f}, tuned "
        f"{tuned_us:.0f} ({without_us / tuned_us:.2f}×, {script_us / tuned_us:.1f}× over script), "
        f"{_roofline_us(p, x) / tuned_us:.0%} of the roofline, error "
        f"{report['relative_error'] or 0:.1g}, {report['seconds']:.0f} s with {report['untried']} "
        f"untried: {' against '.join(steps)}",
        flush=True,
    )
    return without_us / tuned_us, script_us / tuned_us


def compare_cases(cases: Sequence[Any], rehearse: bool) -> bool:
    """Returns whether the kernels' mean gain meets its target, with no case slower."""
    gains, over_script = zip(*(compare_case(p, rehearse) for p in cases), strict=True)
    print(
        f"{len(gains)} cases: geometric mean {geometric_mean(gains):.2f}× from kernels (least "
        f"{min(gains):.2f}×), and {geometric_mean(over_script):.1f}× over script"
    )
    return geometric_mean(gains) >= LEAST_MEAN and min(gains) >= 1


@torch.no_grad()
def max_autotune_gain(p: Any, rehearse: bool) -> float:
    """Prints and returns the gain of torch.compile's max-autotune mode over `script`."""
    chain, x = _chain(p, rehearse)
    compiled = torch.compile(chain, mode="max-autotune", dynamic=False)
    compiled(x)
    script_us, compiled_us = race_us(chain, x, [compiled])
    print(f"{_name(p)}: max-autotune is {script_us / compiled_us:.2f}× over script", flush=True)
    return script_us / compiled_us
