"""Reads the primitives that oneDNN says it ran, from its verbose log."""

import re
from collections import defaultdict

import msgspec

from profiler.explain.tables import per_call

_PRIMITIVE = re.compile(
    r"^(?:onednn|dnnl)_verbose,(?:[^,\n]*,){0,3}?exec(?::\w+)?,cpu,(\w+),([^,\n]*),"
    r"([^\n]*),(\d+(?:\.\d+)?(?:e[-+]?\d+)?)$",
    re.MULTILINE,
)
_FORMAT = re.compile(r"\b(?:src|dst)[:_]\w+:\w*:\w*:(\w+)")


class Primitive(msgspec.Struct, kw_only=True):
    """The calls of one oneDNN primitive with one problem size."""

    name: str
    implementation: str
    formats: str  # These are the memory formats, from source to destination.
    problem: str
    post_ops: list[str]
    calls: int | float
    total_us: float


def read_primitives(log: str, repeats: int = 1) -> list[Primitive]:
    """Parses the log of `repeats` calls, and returns figures for one of them."""
    times = defaultdict(list)
    for name, implementation, details, milliseconds in _PRIMITIVE.findall(log):
        formats = " → ".join(_FORMAT.findall(details))
        post_ops = re.search(r"attr-post-ops:([^ ,]+)", details)
        key = (name, implementation, formats, details.rpartition(",")[2], post_ops and post_ops[1])
        times[key].append(float(milliseconds) * 1e3)
    primitives = [
        Primitive(
            name=name,
            implementation=implementation,
            formats=formats,
            problem=problem,
            post_ops=[_plain(op) for op in post_ops.split("+")] if post_ops else [],
            calls=per_call(len(micros), repeats),
            total_us=sum(micros) / repeats,
        )
        for (name, implementation, formats, problem, post_ops), micros in times.items()
    ]
    return sorted(primitives, key=lambda primitive: -primitive.total_us)


def _plain(post_op: str) -> str:
    name = post_op.partition(":")[0].removeprefix("eltwise_").removeprefix("binary_")
    return "add" if name == "sum" else name
