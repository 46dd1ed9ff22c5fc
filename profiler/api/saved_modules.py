"""Opens a tuned module that was saved in format 1, as a wrapper around the original.

Its pickle names classes and rewrites by modules that are gone, so importing this registers
stand-ins for them.
"""

import re
import sys
import warnings
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec

from profiler.tuning.plan import Convolution, ExamplePlan, Plan, SitePlan, sorted_shapes
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.in_place import attach
from profiler.tuning.runtime.runner import Runner

_KEY = re.compile(
    r"(?:(?P<name>.+) of )?(?P<weight>[\dx]+) ?(?P<words>.*) on (?P<size>[\dx]+) (?P<dtype>\w+)"
)


class _OldPlan(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_OldPlan":
        return super().__new__(cls, fields)


_STAND_INS: dict[str, dict[str, object]] = {
    "runtime.plan": {"Plan": _OldPlan},
    "runtime.dispatch": {"Dispatcher": SimpleNamespace},
    "training_runtime": {},
    "training_runtime.trainable": {"TrainingDispatcher": SimpleNamespace},
    "training_runtime.step": {"compile_step": "inductor", "graph_step": "cuda_graph"},
    "rewrites.inductor": {"inductor": "inductor"},
    "rewrites.recipe": {"recipe": "inductor"},
    "rewrites.autotune": {"cudnn_benchmark": "cudnn_benchmark"},
    "rewrites.cuda_graph": {"cuda_graph": "cuda_graph"},
}
for _module, _names in _STAND_INS.items():
    sys.modules[f"profiler.tuning.{_module}"] = ModuleType(f"profiler.tuning.{_module}")
    vars(sys.modules[f"profiler.tuning.{_module}"]).update(_names)


def migrate(wrapper: Any, state: dict[str, Any]) -> None:
    """Turns the wrapper into a tuned instance of the original's class, with the same plan."""
    original, plans, report = (
        state["_dispatcher"].original,
        state["_dispatcher"].plans,
        state["report"],
    )
    record, interface = report._record, type(wrapper)
    examples = tuple(_example(*plan) for plan in plans) or (ExamplePlan(input_shapes=()),)
    runner = Runner(Plan(training=record.training, examples=examples), interface)
    if any("fft" in name for search in (record, *record.also) for name in search.used):
        note = "Its `fft` rewrites are not exact and were left out, so it may be slower now."
        warnings.warn(f"This module was tuned by an earlier release. {note}", stacklevel=2)
        record.notes = [*record.notes, note]
    runner.found = msgspec.json.encode((record, report._environment))
    tuned = attach(original, runner)
    wrapper.__class__, wrapper.__dict__ = type(tuned), vars(tuned)


def _example(layers: Any, call_rewrites: Any, shapes: Any, _: float, others: Any) -> ExamplePlan:
    sites = tuple(_site(key, steps, others.get(key, ())) for key, steps in layers.items())
    rewrites: Any = ("dynamo", *call_rewrites) if call_rewrites else ()
    return ExamplePlan(input_shapes=sorted_shapes(shapes), call_rewrites=rewrites, sites=sites)


def _site(key: str, steps: Any, without_kernels: Any) -> SitePlan:
    found = _KEY.fullmatch(key)
    assert found
    words, weight = found["words"], _sizes(found["weight"])

    def per_axis(word: str, default: int) -> tuple[int, ...]:
        given = re.search(rf"{word} ([\dx]+)", words)
        return _sizes(given[1]) if given else (default,) * (len(weight) - 2)

    def named(steps: Any) -> Any:
        return tuple((it.name, *args) for it, *args in steps if not it.needs_allowing)

    convolution = Convolution(
        weight_shape=weight,
        stride=per_axis("stride", 1),
        padding=per_axis("pad", 0),
        dilation=per_axis("dilation", 1),
        groups=per_axis("groups", 1)[0],
        transposed="transposed" in words,
    )
    return SitePlan(
        convolution=convolution,
        epilogue=tuple(re.findall(r"\+(\w+)", words)),
        input_size=_sizes(found["size"]),
        dtype=found["dtype"],
        pass_=Pass(found["name"] or Pass.OUTPUT),
        steps=named(steps),
        steps_uncompiled=named(steps),
        steps_without_kernels=named(without_kernels),
    )


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
