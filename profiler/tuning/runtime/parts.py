"""Cuts a graph from Dynamo wherever one of its outputs goes into another.

A compiled graph is one node to autograd. Uncut, a hook on such an output, or a gradient with
respect to it, would silently miss all that flows back to it from the other outputs.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from profiler.torch_compat import base_of
from profiler.tuning.runtime.dependencies import dependencies_in
from profiler.tuning.runtime.nodes import (
    bases_changed_by,
    example_of,
    example_tensors_of,
    returned_by,
    written_by,
)

GraphCompiler = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]
_Outputs = dict[int, int]  # This maps the `id` of each output's example to the `id` of its base.


def compile_in_parts(
    graph: GraphModule, examples: list[Tensor], compiler: GraphCompiler
) -> Callable[..., Any]:
    """Returns a function that computes what the graph does. Most graphs need no cut."""
    part_of = _assign_parts(_outputs_read_by_nodes(graph.graph))
    if not any(part_of.values()):
        return _compile_distinct_outputs(graph, examples, compiler)
    if _changes_across_parts(part_of):  # AOTAutograd can fail on that, or lose a view's base.
        return graph.forward
    whole = split_module(graph, graph, part_of.__getitem__, keep_original_order=True)
    for node in whole.graph.find_nodes(op="call_module"):
        part: Any = whole.get_submodule(str(node.target))
        node.op, node.target = "call_function", _compiled_on_first_call(part, compiler)
    whole.recompile()
    return whole.forward


def needs_cutting(graph: GraphModule) -> bool:
    """Returns whether it has several parts. Those are compiled only at their first calls."""
    return any(_assign_parts(_outputs_read_by_nodes(graph.graph)).values())


def _differentiable_outputs(graph: Graph) -> tuple[_Outputs, set[Node]]:
    """Returns the outputs that can get a gradient, and the nodes that they are computed from."""
    dependencies, outputs, nodes = dependencies_in(graph), _Outputs(), set[Node]()
    trainable = {x for x in dependencies.inputs if getattr(example_of(x), "requires_grad", False)}
    for node, upstream in zip(returned_by(graph), dependencies.of_outputs, strict=True):
        y = example_of(node)
        is_float = isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())
        if is_float and upstream & trainable:
            outputs[id(y)] = id(base_of(y))
            nodes |= upstream
    return outputs, nodes


def _outputs_read_by_nodes(graph: Graph) -> dict[Node, _Outputs]:
    """Returns, for every node in order, the graph's outputs that it may send a gradient to."""
    outputs, in_backward_pass = _differentiable_outputs(graph)
    last_write = {base: i for i, node in enumerate(graph.nodes) for base in bases_changed_by(node)}
    reads = {node: _Outputs() for node in graph.nodes}
    for position, node in enumerate(graph.nodes):
        if node not in in_backward_pass:
            continue
        # An in-place op, or a view that a later one writes through, is still computing its base.
        written = {id(base_of(y)) for y in written_by(node)}
        unfinished = {base for base in written if last_write.get(base, -1) >= position}
        operands = (x for x in map(example_of, node.all_input_nodes) if isinstance(x, Tensor))
        read = {id(it) for x in operands for it in (x, base_of(x))} & outputs.keys()
        reads[node] = {key: outputs[key] for key in read if outputs[key] not in unfinished}
    return reads


def _assign_parts(reads: dict[Node, _Outputs]) -> dict[Node, int]:
    """Starts a new part at each node that reads an output which this part has made or changed."""
    part, part_of = 0, dict[Node, int]()
    made_in, changed_in = dict[int, int | None](), dict[int, int]()
    for node, outputs in reads.items():
        if any(part in (made_in.get(key), changed_in.get(base)) for key, base in outputs.items()):
            part += 1
        part_of[node] = part
        made_in.setdefault(id(example_of(node)), None if node.op == "placeholder" else part)
        changed_in |= dict.fromkeys(bases_changed_by(node), part)
    return part_of


def _changes_across_parts(part_of: dict[Node, int]) -> bool:
    """Returns whether a part may change in place what an earlier part made."""
    maker = {id(base_of(y)): node for node in reversed(part_of) for y in example_tensors_of(node)}
    return any(
        maker[base].op != "placeholder" and part_of[maker[base]] < part
        for node, part in part_of.items()
        for base in bases_changed_by(node)
    )


def _compiled_on_first_call(part: GraphModule, compiler: GraphCompiler) -> Callable[..., Any]:
    """Defers compiling, since a part's real inputs exist only once the earlier parts have run."""
    output, compiled = part.graph.output_node(), None
    if is_single := isinstance(output.args[0], Node):  # The compiler needs a tuple of outputs.
        output.args = (output.args,)
        part.recompile()

    def compiled_part(*inputs: Any) -> Any:
        nonlocal compiled
        compiled = compiled or _compile_distinct_outputs(part, [*inputs], compiler)
        return compiled(*inputs)[0] if is_single else compiled(*inputs)

    return compiled_part


def _compile_distinct_outputs(
    graph: GraphModule, examples: list[Tensor], compiler: GraphCompiler
) -> Callable[..., Any]:
    """Compiles the graph without its duplicate outputs, and puts them back after each call.

    An in-place op or a needless `contiguous` gives one tensor several nodes. If the compiled graph
    returned them all, each could become a separate tensor with only its own gradient.
    """
    returned = returned_by(graph.graph)
    keys = [id(y if isinstance(y := example_of(node), Tensor) else node) for node in returned]
    distinct = dict(zip(keys, returned, strict=True))
    if len(distinct) == len(returned):
        return compiler(graph, examples)
    graph.graph.output_node().args = (tuple(distinct.values()),)
    graph.recompile()
    compiled = compiler(graph, examples)
    with_repeats = itemgetter(*(list(distinct).index(key) for key in keys))
    return lambda *inputs: with_repeats(compiled(*inputs))
