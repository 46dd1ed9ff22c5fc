"""One side of one case of `benchmarks.tuning`, which runs each in a process of its own.

The side `earlier` finds an earlier release as `profiler`.
"""

import gc
import json
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import profiler
from benchmarks.tuning_cases import CASES, Case
from benchmarks.turns import Turns

_BLOCKS, _BLOCKS_OF_LONG_CALLS, _BLOCK_S = 9, 3, 0.03
_WARM_CALLS = 4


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


def time_us(call: Callable[[], object]) -> float:
    """Returns the median of several blocks of calls in a row."""

    def block_s(count: int) -> float:
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (perf_counter() - start) / count

    count = round(_BLOCK_S / block_s(2))
    blocks = _BLOCKS if count else _BLOCKS_OF_LONG_CALLS
    return round(1e6 * median(block_s(max(count, 1)) for _ in range(blocks)), 1)


def reserved_bytes(call: Callable[[], object]) -> int:
    """Returns what the allocator holds during a call, the pools of CUDA graphs included."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_reserved()


def take_turns_in_searches(turns: Turns) -> None:
    """Gives each search a clock that takes turns."""
    from profiler.tuning.search.clock import MAKE_CLOCK, Clock  # An earlier release has none.

    class SharedClock(Clock):
        now, turn = turns.now, turns.turn

    MAKE_CLOCK.set(SharedClock)


def tuned_model(case: Case, side: str, folder: Path, model: nn.Module, x: Tensor) -> Any:
    """Searches, unless the folder has a search's result. An earlier release's file is applied."""
    report, file = folder / "report.json", folder / "tuned.py"
    with torch.autocast("cuda", case.dtype, enabled=case.training):
        if not report.exists():
            tuned = profiler.tune(model, x, backward=case.training)
            if tuned.gain:
                tuned.save(file)
            report.write_text(json.dumps(tuned.report.to_dict()))
            if side == "tuned":
                return tuned
            del tuned
        return runpy.run_path(str(file))["apply"](model, x) if file.exists() else model


def calls_of(
    case: Case, side: str, folder: Path, model: nn.Module, x: Tensor
) -> dict[str, Callable[[], object]]:
    """Returns the calls to time, by their sides. Eager mode is timed beside the tuned model."""
    if side == "expert":
        return {side: as_expert(case, model, x)}
    eager = {"eager": call_of(case, model, x)} if side == "tuned" else {}
    return {side: call_of(case, tuned_model(case, side, folder, model, x), x), **eager}


def found_by_search(folder: Path) -> dict[str, Any]:
    """Returns the part of a report that is kept in a row."""
    report = json.loads((folder / "report.json").read_text())
    steps = [step.split()[0] for layer in report["layers"] for step in layer["rewrites"]]
    return {
        **{key: report.get(key) for key in ("weights_us", "untried")},
        "rewrites": sorted({*steps, *report["rewrites"], *report.get("blocks", ())}),
    }


def measure(case: Case, side: str, folder: Path, turns: Turns) -> None:
    """Prepares a side, times it alone, and writes its rows and a trace."""
    torch.set_grad_enabled(case.training)
    if side == "tuned":
        take_turns_in_searches(turns)
    model, x = build(case)
    start_s, calls = turns.now(), calls_of(case, side, folder, model, x)
    for name, call in calls.items():
        for _ in range(_WARM_CALLS):
            call()
        if name == side:  # This comes before eager mode has left its blocks in the allocator.
            ready_s, reserved = round(turns.now() - start_s), reserved_bytes(call)
    with turns.turn():
        times_us = {name: time_us(call) for name, call in calls.items()}
    rows = [
        {
            "group": case.group,
            "case": case.name,
            "input": case.input,
            "dtype": str(case.dtype).removeprefix("torch."),
            "side": name,
            "time_us": times_us[name],
            **({"ready_s": ready_s, "reserved_bytes": reserved} if name == side else {}),
            **(found_by_search(folder) if name in ("tuned", "earlier") else {}),
            "card": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),
            "triton": import_module("triton").__version__,
        }
        for name in calls
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    with torch.profiler.profile() as trace, turns.turn():
        calls[side]()
        torch.cuda.synchronize()
    trace.export_chrome_trace(str(folder / "trace.json"))


if __name__ == "__main__":
    number, side, folder = sys.argv[1:]
    measure(CASES[int(number)], side, Path(folder), Turns(Path(folder).parent))
