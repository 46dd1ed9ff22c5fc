"""Eager mode: the workload runs as it was written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.profiler import record_function

from profiler.backends.interface import Backend, Prepared, Target
from profiler.runs.records import EAGER
from profiler.torch_compat import jit_cold_copy
from profiler.trace.events import scope_name
from profiler.workload.hooks import module_hooks
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload


def prepare_eager(workload: Workload, target: Target) -> Prepared:
    """Calls the workload directly. A scripted module runs with the JIT's optimisations off."""
    fn = workload.fn
    if not isinstance(fn, torch.jit.ScriptModule):
        mark_modules = partial(_module_scopes, fn)
        return Prepared(call_of(fn, workload), shape_generic_fn=fn, mark_modules=mark_modules)
    call = call_of(jit_cold_copy(fn), workload)

    def interpreted() -> Any:
        with torch.jit.optimized_execution(False):
            return call()

    return Prepared(interpreted, with_modules=True)


@contextmanager
def _module_scopes(fn: Callable[..., Any]) -> Iterator[None]:
    """Wraps each module's call in a profiler annotation that names the module."""
    open_scopes: list[record_function] = []

    def enter(path: str, module: object, inputs: object) -> None:
        open_scopes.append(record_function(scope_name(path, type(module).__name__)))
        open_scopes[-1].__enter__()

    def leave(*_: object) -> None:
        open_scopes.pop().__exit__(None, None, None)

    with ExitStack() as stack:
        if isinstance(fn, torch.fx.GraphModule):
            vars(fn)["forward"] = _AnnotatingInterpreter(fn).run
            stack.callback(vars(fn).pop, "forward")
        stack.enter_context(module_hooks(fn, enter, leave))
        yield


class _AnnotatingInterpreter(torch.fx.Interpreter):
    """Annotates an exported program, which has no submodules but records each node's origin."""

    def run_node(self, node: torch.fx.Node) -> Any:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        if node.op != "call_function" or not modules:
            return super().run_node(node)
        path, kind = modules[-1]
        with record_function(scope_name(path, getattr(kind, "__name__", kind).rpartition(".")[2])):
            return super().run_node(node)


BACKENDS = [Backend(name=EAGER, prepare_fn=prepare_eager, order=0, can_time_backward_alone=True)]
