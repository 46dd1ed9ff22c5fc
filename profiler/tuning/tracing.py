"""What a trace of a tuned model needs: its modules marked, and its call without CUDA graphs."""

import ast
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from profiler.backends.inductor_origins import InductorOrigins
from profiler.backends.marking import Origin, marked
from profiler.tuning.runtime.inference_pass import RewrittenGraph
from profiler.tuning.runtime.program import Program
from profiler.workload.passes import Call


@contextmanager
def marking(program: Program, origins: InductorOrigins) -> Iterator[None]:
    """Runs the ops of a program's graphs in annotations that name their modules."""
    built = [it for region in program.tracer.regions for it in region.compiled.values()]
    with ExitStack() as stack:
        stack.enter_context(origins.marking())
        for each in built:
            if isinstance(each, RewrittenGraph):
                stack.enter_context(_marked_graph(each.graph, origins))
                stack.enter_context(_marked_graph(each.weights_graph, origins))
        yield


def without_cuda_graphs(program: Program, call: Call) -> Any:
    """Makes a call in which each op launches its own kernels."""
    failures = {each: each.failure for each in program.graphed}
    try:
        for each in failures:
            each.failure = "it is being traced"
        return call()
    finally:
        for each, failure in failures.items():
            each.failure = failure


def _marked_graph(graph: Any, origins: InductorOrigins) -> Any:
    by_name = {node.name: origins.origin_of(node) for node in graph.graph.nodes}

    def origin_of(statement: ast.stmt) -> Origin | None:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call()):
                return by_name.get(name)
        return None

    return marked(graph.forward.__func__, graph.code, origin_of)
