"""Compiles a graph from Dynamo whose sizes are symbols.

That must be done at once, while Dynamo can still take the guards that Inductor adds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from profiler.torch_compat import convolutions_allow_tf32
from profiler.torch_compat.inductor import compile_for_training, library_gradients
from profiler.tuning.runtime.any_size import AnySizeConvolutions, replace_convolutions
from profiler.tuning.runtime.backward_hooks import with_backward_hooks
from profiler.tuning.runtime.blocks import replace_blocks
from profiler.tuning.runtime.nodes import copy_of_graph, example_tensors_of
from profiler.tuning.runtime.parts import compile_in_parts, needs_cutting
from profiler.tuning.runtime.recomputing import WrittenGraph
from profiler.tuning.runtime.regions import Function, Setting, building, inductor_settings


def compile_for_any_size(graph: GraphModule, examples: Sequence[Any], setting: Setting) -> Function:
    """Returns a function that computes what the graph does, at every size that its guards allow."""
    as_written = copy_of_graph(graph)
    uncompiled = partial(setting.uncompiled, as_written.forward)
    ops = [node for node in graph.graph.nodes if node.op != "placeholder"]
    needs_gradient = any(x.grad_fn for x in example_tensors_of(ops))
    is_plain = all(
        type(x) in (torch.Tensor, torch.nn.Parameter) for x in filter(torch.is_tensor, examples)
    )
    if not is_plain or "inductor" not in setting.plan.call_rewrites:
        return uncompiled
    convolutions = AnySizeConvolutions(setting.plan, in_graph=True, training=setting.training)

    def compiler(part: GraphModule, _: object) -> Function:
        replace_convolutions(replace_blocks(part, setting.plan.blocks), convolutions)
        with building(), library_gradients():
            return compile_for_training(
                part, examples, layout_optimization=False, **inductor_settings()
            )

    def step_compiler(part: GraphModule, _: object) -> Function:
        written = WrittenGraph(copy_of_graph(part))
        return with_backward_hooks(compiler(part, examples), written)

    if not needs_gradient:
        compiled = compiler(graph, examples)
    elif not setting.training or needs_cutting(graph) or WrittenGraph(graph).changes_an_activation:
        return uncompiled
    else:
        compiled = compile_in_parts(graph, [*examples], step_compiler)
    # Dynamo has no guard for this flag, which is built into the generated kernels.
    tf32 = convolutions_allow_tf32()
    return lambda *inputs: (compiled if convolutions_allow_tf32() == tf32 else uncompiled)(*inputs)
