"""Records what a call does, as a graph of ATen ops with no in-place op in it."""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves


class Captured(NamedTuple):
    graph: torch.fx.GraphModule  # from the input tensors to a list of the output tensors
    examples: list[Tensor]
    strides: list[tuple[int, ...]]  # of the outputs
    nest: Callable[[list[Tensor]], Any]  # gives those the structure of the result


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def nester(value: Any) -> Callable[[Sequence[Tensor]], Any]:
    """A function that makes `value` again, around other tensors."""
    if isinstance(value, Tensor):
        return lambda tensors: tensors[0]
    leaves, spec = tree_flatten(value)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | bool | int | float | str | None):
            raise ValueError(f"it takes or returns a {type(leaf).__name__}; use a tuple or a dict")
    rest = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def nest(tensors: Sequence[Tensor]) -> Any:
        each = iter(tensors)
        return spec.unflatten([next(each) if leaf is ... else leaf for leaf in rest])

    return nest


def capture(module: Callable[..., Any], inputs: Sequence[Any]) -> Captured:
    if isinstance(module, torch.jit.ScriptModule):  # a warm one may run kernels that leave no op
        torch.jit.save(module, saved := io.BytesIO())
        module = torch.jit.load(io.BytesIO(saved.getvalue()))
    examples = [x.detach().clone() for x in tensors_of(tuple(inputs))]
    nest, results = nester(tuple(inputs)), []

    def flat(*tensors: Tensor) -> list[Tensor]:
        results.append(module(*nest(tensors)))
        return tensors_of(results)

    with torch.jit.optimized_execution(False):
        graph = make_fx(flat)(*examples)
    with torch.autocast(examples[0].device.type, enabled=False):  # its casts are in the graph
        graph = make_fx(torch.func.functionalize(graph))(*examples)
    if any(hasattr(n.target, "_schema") and n.target._schema.is_mutable for n in graph.graph.nodes):
        raise ValueError("it writes to its inputs or to its own state")
    for name in {node.target for node in graph.graph.find_nodes(op="get_attr")}:
        constant = getattr(graph, name).detach().clone()
        delattr(graph, name)
        setattr(graph, name, constant)
    return Captured(graph, examples, [y.stride() for y in tensors_of(results)], nester(results[0]))
