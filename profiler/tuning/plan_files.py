"""Writes a plan as JSON or as a short Python file, and reads its JSON. Reading runs no code."""

import inspect
import json
import re
from os import PathLike
from pathlib import Path
from pprint import pformat
from typing import Any

import msgspec

from profiler.errors import InputError
from profiler.tuning.plan import FORMAT_VERSION, ExamplePlan, NamedSteps, Plan
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.sites import Operand

_PYTHON_FILE = '''\
"""A plan of rewrites that make a model faster. This file needs fuseprof."""

import profiler

PLAN = {plan}


def apply(module, /, *inputs, **keywords):
    """Returns a tuned module, which has been prepared and checked for a call like this one."""
    return profiler.with_plan(module, PLAN, *inputs, **keywords)
'''
_WORD_ARGUMENTS = {
    "layout": ("channels_last", "contiguous"),
    "name": ("float16", "bfloat16"),
    "loads": ("plain", "tiles"),
}
_MAX_ARGUMENT = 4096


def to_json(plan: Plan) -> bytes:
    """Returns the text of plan.json, with a line for each key."""
    text = msgspec.json.format(msgspec.json.encode(plan))
    return re.sub(rb"(?<=[\[,])\n +(?=[\d\[]|\"\w+\"[,\n])|\n +(?=\])", b"", text) + b"\n"


def to_python(plan: Plan) -> bytes:
    """Returns the text of tuned.py."""
    literal = pformat(json.loads(to_json(plan)), width=100, sort_dicts=False, compact=True)
    return _PYTHON_FILE.format(plan=literal).encode()


def read_plan(source: str | PathLike[str] | dict[str, Any]) -> Plan:
    """Reads a file, or what JSON has been parsed from one. Raises InputError if it is no plan."""
    if isinstance(source, dict):
        return _checked(source, "The plan")
    if not isinstance(source, str | PathLike):
        raise InputError(f"A plan is the path of a plan.json, not a {type(source).__name__}.")
    path = Path(source)
    if path.suffix == ".py":
        raise InputError(f"{path} is Python, not a plan's JSON. Import its `apply` instead.")
    try:
        return _checked(json.loads(path.read_bytes()), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a plan.json.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(str(path), str(error)) from None


def _checked(data: Any, name: str) -> Plan:
    if not (isinstance(data, dict) and isinstance(data.get("plan_version"), int)):
        raise InputError(f"{name} is not a plan. Give the plan.json of a tuned run.")
    if data["plan_version"] > FORMAT_VERSION:
        raise InputError(f"{name} is from a newer release of fuseprof. Upgrade, or tune again.")
    try:
        plan = msgspec.convert(data, Plan)
    except msgspec.ValidationError as error:
        raise _damaged(name, str(error)) from None
    if plan.others and not all(it.module and not it.others for it in plan.parts):
        raise _damaged(name, "each of its parts must be for one module")
    for example in (it for part in plan.parts for it in (*part.examples, part.any_size) if it):
        if (rewrites := example.call_rewrites + example.blocks) and "dynamo" not in rewrites:
            raise _damaged(name, f"{rewrites[0]} needs dynamo")
        for _, shape, strides in example.output_layouts:
            if len(shape) != len(strides) or not Operand(shape, strides).is_dense:
                raise _damaged(
                    name, f"an output of {[*shape]} cannot have the strides {[*strides]}"
                )
        for step in _steps_in(example):
            if not step or step[0] not in REWRITES:
                raise InputError(
                    f"{name} has the step {[*step]}, which this release of fuseprof does not "
                    "know. Upgrade, or tune again."
                )
            if not _takes(str(step[0]), step[1:]):
                raise _damaged(name, f"{step[0]} cannot take {[*step[1:]]}")
    for step in (step for part in plan.parts if part.any_size for step in _steps_in(part.any_size)):
        if not REWRITES[str(step[0])].takes_any_size:
            raise _damaged(name, f"{step[0]} does not hold at any size")
    return plan


def _steps_in(example: ExamplePlan) -> NamedSteps:
    return tuple(
        step
        for site in example.sites
        for step in (*site.steps, *site.steps_uncompiled, *site.steps_without_kernels)
    )


def _takes(rewrite: str, arguments: tuple[str | int, ...]) -> bool:
    _, *names = inspect.signature(REWRITES[rewrite].transform).parameters
    allowed = [_WORD_ARGUMENTS.get(name, range(1, _MAX_ARGUMENT + 1)) for name in names]
    pairs = zip(arguments, allowed, strict=False)
    return len(names) == len(arguments) and all(value in values for value, values in pairs)


def _damaged(name: str, cause: str) -> InputError:
    return InputError(f"{name} is damaged: {cause[:200]}. Copy it again, or tune again.")
