"""Records what a call does, as a graph of ATen ops in which none is in-place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.tuning.runtime.torch_private import (
    make_fx,
    op_schema,
    reload_script_module,
    tree_flatten,
)


class Captured(NamedTuple):
    """One call of a module, as a graph from its input tensors to a list of its output tensors."""

    graph: torch.fx.GraphModule
    examples: list[Tensor]
    output_strides: list[tuple[int, ...]]
    unflatten_output: Callable[[list[Tensor]], Any]


def tensors_of(value: Any) -> list[Tensor]:
    """Lists the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def unflattener(value: Any) -> Callable[[Sequence[Tensor]], Any]:
    """Returns a function that rebuilds `value` with other tensors in the place of its own."""
    if isinstance(value, Tensor):
        return lambda tensors: tensors[0]
    leaves, spec = tree_flatten(value)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | bool | int | float | str | None):
            raise ValueError(f"it takes or returns a {type(leaf).__name__}; use a tuple or a dict")
    template = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def unflatten(tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return spec.unflatten([next(remaining) if leaf is ... else leaf for leaf in template])

    return unflatten


def capture(module: Callable[..., Any], inputs: Sequence[Any]) -> Captured:
    """Traces one call. The graph holds its own copy of the weights."""
    if isinstance(module, torch.jit.ScriptModule):
        # A warmed module may run fused kernels that leave no op, so a fresh copy is traced.
        module = reload_script_module(module)
    examples = [x.detach().clone() for x in tensors_of(tuple(inputs))]
    unflatten_inputs, results = unflattener(tuple(inputs)), []

    def flat(*tensors: Tensor) -> list[Tensor]:
        results.append(module(*unflatten_inputs(tensors)))
        return tensors_of(results)

    with torch.jit.optimized_execution(False):
        graph = make_fx(flat)(*examples)
    with torch.autocast(examples[0].device.type, enabled=False):  # The graph has its casts already.
        graph = make_fx(torch.func.functionalize(graph))(*examples)
    if any(schema and schema.is_mutable for schema in map(op_schema, graph.graph.nodes)):
        raise ValueError("it writes to its inputs or to its own state")
    for name in {node.target for node in graph.graph.find_nodes(op="get_attr")}:
        constant = getattr(graph, name).detach().clone()
        delattr(graph, name)
        setattr(graph, name, constant)
    strides = [y.stride() for y in tensors_of(results)]
    return Captured(graph, examples, strides, unflattener(results[0]))
