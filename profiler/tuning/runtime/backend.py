"""The backend behind `torch.compile(model, backend="fuseprof", options={"plan": path})`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from profiler.errors import InputError
from profiler.tuning.plan import sorted_shapes
from profiler.tuning.plan_files import read_plan
from profiler.tuning.runtime.any_size import any_size_plan
from profiler.tuning.runtime.any_size_pass import AnySizeRegion
from profiler.tuning.runtime.program import Program
from profiler.tuning.runtime.regions import Function, Region
from profiler.tuning.runtime.runner import FIRST_CALLS


def backend(
    graph: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, **_: Any
) -> Function:
    """Applies a plan to one graph from Dynamo. Only a graph's first calls capture CUDA graphs."""
    if not (options and options.keys() == {"plan"}):
        raise InputError('The fuseprof backend takes one option: options={"plan": "plan.json"}.')
    plan = read_plan(options["plan"])
    if any(isinstance(x, torch.SymInt) for x in examples):
        any_size = max(map(any_size_plan, plan.parts), key=lambda it: len(it.call_rewrites))
        if any_size.call_rewrites:
            return AnySizeRegion(
                graph, examples, Program(any_size, plan.training, _warn, any_size=True)
            )
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    shapes = sorted_shapes(x.shape for x in tensors if not isinstance(x, torch.nn.Parameter))
    # A graph's inputs include the buffers, and leave out the call's inputs that it does not use.
    every = ((part, it) for part in plan.parts for it in part.examples)
    plan, example = next((it for it in every if {*it[1].input_shapes} & {*shapes}), (plan, None))
    program = Program(example or plan.nearest(shapes).without_cuda_graph(), plan.training, _warn)
    region, first_calls = Region(graph, lambda: program), iter(range(FIRST_CALLS))

    def run(*inputs: Any) -> Any:
        if not program.plan.call_rewrites:
            return program.uncompiled(graph.forward, *inputs)
        program.may_capture = next(first_calls, None) is not None
        return region(*inputs)

    return run


def _warn(how: str, why: str) -> None:
    warnings.warn(f"The tuned model runs {how}, since {why}.", stacklevel=2)
