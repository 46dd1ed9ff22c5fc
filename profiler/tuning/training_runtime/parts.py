"""Cuts a graph from Dynamo wherever one of its outputs goes into another.

A compiled graph is one node to autograd. Uncut, a hook on such an output, or a gradient with
respect to it, would silently miss all that flows back to it from the other outputs.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from profiler.tuning.runtime.torch_private import base_of
from profiler.tuning.training_runtime.dependencies import (
    bases_changed_by,
    dependencies_in,
    example_of,
    returned_by,
    tensors_in,
    written_by,
)

GraphCompiler = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]


def compile_in_parts(
    graph: GraphModule, examples: list[Tensor], compiler: GraphCompiler
) -> Callable[..., Any]:
    """Returns a function like the graph. Most graphs are one part."""
    part_of = _assign_parts(graph.graph)
    if not any(part_of.values()):
        return compiler(graph, examples)
    if _changes_across_parts(part_of):  # AOTAutograd can fail on that, or lose a view's base.
        return graph.forward
    whole = split_module(graph, graph, part_of.__getitem__, keep_original_order=True)
    for node in whole.graph.find_nodes(op="call_module"):
        part: Any = whole.get_submodule(str(node.target))
        node.op, node.target = "call_function", _compiled_on_first_call(part, compiler)
    whole.recompile()
    return whole.forward


def _assign_parts(graph: Graph) -> dict[Node, int]:
    """Numbers each node's part, and makes later parts read the very tensor that is returned."""
    base_of_output, differentiated = _differentiable_outputs(graph)
    last_change = {base: node for node in graph.nodes for base in bases_changed_by(node)}
    part, part_of, handed_on = 0, dict[Node, int](), dict[int, Node]()
    seen, made_here, changed_here = set[int](), set[int](), set[int]()
    for node in graph.nodes:
        # A view that is taken to write through, or an in-place op, does not use the finished value.
        bases = {id(base_of(y)) for y in written_by(node)} & last_change.keys()
        unfinished = {base for base in bases if last_change[base] not in part_of}
        tensors = (x for x in map(example_of, node.all_input_nodes) if isinstance(x, Tensor))
        operands = {id(it) for x in tensors for it in (x, base_of(x))}
        used = operands & base_of_output.keys() if node in differentiated else set()
        used = {it for it in used if base_of_output[it] not in unfinished}
        if any(it in made_here or base_of_output[it] in changed_here for it in used):
            part, made_here, changed_here = part + 1, set(), set()
        for operand in node.all_input_nodes:
            if (key := id(example_of(operand))) in used or key in handed_on:
                node.replace_input_with(operand, handed_on.setdefault(key, operand))
        part_of[node], made = part, {id(example_of(node))} - seen
        seen |= made
        if node.op != "placeholder":
            made_here |= made
            changed_here |= bases_changed_by(node)
    return part_of


def _differentiable_outputs(graph: Graph) -> tuple[dict[int, int], set[Node]]:
    """Returns the `id` of each such output with its base's, and the nodes that went into any."""
    dependencies, bases, nodes = dependencies_in(graph), dict[int, int](), set[Node]()
    learning = {x for x in dependencies.inputs if getattr(example_of(x), "requires_grad", False)}
    for node, upstream in zip(returned_by(graph), dependencies.of_outputs, strict=True):
        y = example_of(node)
        if (
            isinstance(y, Tensor)
            and upstream & learning
            and (y.is_floating_point() or y.is_complex())
        ):
            bases[id(y)] = id(base_of(y))
            nodes |= upstream
    return bases, nodes


def _changes_across_parts(part_of: dict[Node, int]) -> bool:
    """Returns whether a part may change in place what an earlier part made."""
    maker = {id(base_of(y)): node for node in reversed(part_of) for y in tensors_in(node)}
    return any(
        maker[base].op != "placeholder" and part_of[maker[base]] < part
        for node, part in part_of.items()
        for base in bases_changed_by(node)
    )


def _compiled_on_first_call(part: GraphModule, compiler: GraphCompiler) -> Callable[..., Any]:
    """A part's real inputs exist only once the earlier parts have run."""
    output, compiled = part.graph.output_node(), None
    if is_single := isinstance(output.args[0], Node):
        output.args = (output.args,)
        part.recompile()

    def compiled_part(*inputs: Any) -> Any:
        nonlocal compiled
        compiled = compiled or compiler(part, [*inputs])
        return compiled(*inputs)[0] if is_single else compiled(*inputs)

    return compiled_part
