"""Exports a call under its plan, with the weights frozen and the rewrites' work on them done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from profiler.torch_compat import map_tensors, tree_leaves
from profiler.torch_compat.packages import input_guards, lifted_inputs
from profiler.tuning.copies import copy_of_inputs, modules_of
from profiler.tuning.layer import Layer
from profiler.tuning.plan import ExamplePlan
from profiler.tuning.rewrite import Pass, Steps
from profiler.tuning.rewrites.fused import cudnn_fused
from profiler.tuning.rewrites.neighbours import fuse_concatenation
from profiler.tuning.runtime.blocks import replace_blocks
from profiler.tuning.runtime.choosing import usable_steps
from profiler.tuning.runtime.inference_pass import AtenGraph, RewrittenGraph
from profiler.tuning.runtime.nodes import copy_of_graph
from profiler.tuning.sites import Operand
from profiler.tuning.snapshot import Snapshot
from profiler.workload.keywords import Keywords, split_inputs
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload

Varying = Sequence[Sequence[int]]  # For each tensor among the inputs, these dimensions vary.


class _Call(torch.nn.Module):
    """Returns plain containers, since a library's own classes would need that library to load.

    Their tensors have the layouts of eager mode, which tracing can miss where a size is 1.
    """

    def __init__(self, example: Workload) -> None:
        super().__init__()
        self.parts, self._example = torch.nn.ModuleList(modules_of(example.fn)), example
        state, outputs = Snapshot(example.fn), self._outputs(copy_of_inputs(example.inputs))
        state.restore()
        self._layouts = [Operand.of(y) for y in tree_leaves(outputs) if isinstance(y, Tensor)]

    def forward(self, *args: Any, **keywords: Any) -> Any:
        layouts = iter(self._layouts)
        outputs = self._outputs((*args, Keywords(keywords)) if keywords else args)
        return map_tensors(lambda y: next(layouts).with_its_order(y), outputs)

    def _outputs(self, inputs: Sequence[Any]) -> Any:
        return in_plain_containers(
            call_of(self._example.fn, replace(self._example, inputs=inputs))()
        )


class _Frozen(torch.nn.Module):
    """Calls a graph with its own constants, and with the call's inputs where `given` has None."""

    def __init__(
        self,
        graph: GraphModule,
        given: Sequence[Tensor | None],
        like: ExportedProgram,
        guards: Callable[..., None],
    ) -> None:
        super().__init__()
        self.graph, self._like, self._guards = graph, [like], guards
        self._is_input = [it is None for it in given]
        nodes = graph.graph.find_nodes(op="placeholder")
        for at, (node, x) in enumerate(zip(nodes, given, strict=True)):
            if x is not None and node.users:  # The others would only make the file larger.
                self.register_buffer(f"constant_{at}", x.detach())

    def forward(self, *args: Any, **keywords: Any) -> Any:
        self._guards(*(leaves := tree_leaves((args, keywords))))
        inputs = (x for x in leaves if isinstance(x, Tensor))
        places = enumerate(self._is_input)
        results = self.graph(
            *(next(inputs) if it else getattr(self, f"constant_{at}", None) for at, it in places)
        )
        return self._like[0].call_spec.out_spec.unflatten(results)


def in_plain_containers(value: Any) -> Any:
    """Turns dataclasses and other mappings into dicts, and named tuples into tuples."""
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {it.name: getattr(value, it.name) for it in fields(value)}
    if isinstance(value, Mapping):
        return {key: in_plain_containers(it) for key, it in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(in_plain_containers, value))
    return value


def export_as_written(example: Workload, varying: Varying) -> ExportedProgram:
    """Exports the call with no rewrites. This raises for a model that cannot be exported whole."""
    return _export(_Call(example), example, varying)


def with_rewrites(
    program: ExportedProgram, example: Workload, varying: Varying, plan: ExamplePlan
) -> ExportedProgram:
    """Returns a program that computes the same under this plan."""
    guards = input_guards(program)
    graph, lifted = lifted_inputs(program)
    given = (x for x in tree_leaves(split_inputs(example.inputs)) if isinstance(x, Tensor))
    inputs = [next(given) if x is None else x for x in lifted]
    symbolic = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    source = replace_blocks(copy_of_graph(graph), plan.blocks)
    traced = AtenGraph.of(source, symbolic if any(varying) else inputs, lambda it: it.forward)
    rewritten = RewrittenGraph(traced.graph, partial(_steps_for, plan))
    if any(lifted[at] is None for at in rewritten.weight_positions):
        raise ValueError("a convolution's weight is computed from an input")
    constants = [*rewritten.prepared(inputs), *rewritten.read(lifted)]
    frozen = _Frozen(rewritten.graph, constants, program, guards)
    return _export(frozen, example, varying)


def _steps_for(plan: ExamplePlan, layer: Layer) -> Steps:
    """A package cannot call cuDNN's fused ops, or give a kernel a list of tensors."""
    steps = usable_steps(plan, layer, Pass.OUTPUT, in_graph=True)
    return tuple(step for step in steps if step[0] not in (cudnn_fused, fuse_concatenation))


def _export(module: torch.nn.Module, example: Workload, varying: Varying) -> ExportedProgram:
    args, keywords = map_tensors(Tensor.detach, split_inputs(example.inputs))
    shapes = ShapesCollection()
    tensors = (x for x in tree_leaves((args, keywords)) if isinstance(x, Tensor))
    for x, dimensions in zip(tensors, varying, strict=False):
        shapes[x] = dict.fromkeys(dimensions, Dim.DYNAMIC)
    dynamic = shapes.dynamic_shapes(module, args, keywords) if any(varying) else None
    return torch.export.export(module, args, keywords, dynamic_shapes=dynamic, strict=False)
