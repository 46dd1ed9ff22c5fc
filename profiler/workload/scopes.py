"""Marks in a trace which module of an eager workload each op belongs to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.profiler import record_function

from profiler.trace.events import scope_name


@contextmanager
def module_scopes(fn: Callable[..., Any]) -> Iterator[None]:
    """Scripted modules refuse hooks, and the profiler marks them itself."""
    entered: list[record_function] = []

    def enter(path: str, module: object, inputs: object) -> None:
        entered.append(record_function(scope_name(path, type(module).__name__)))
        entered[-1].__enter__()

    def leave(*_: object) -> None:
        entered.pop().__exit__(None, None, None)

    with ExitStack() as stack:
        if isinstance(fn, torch.fx.GraphModule):
            vars(fn)["forward"] = _ScopedProgram(fn).run
            stack.callback(vars(fn).pop, "forward")
        stack.enter_context(hooked(fn, enter, leave))
        yield


@contextmanager
def hooked(fn: object, enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """`enter` gets each eager module's path, the module and its inputs."""
    with ExitStack() as stack:
        for path, module in fn.named_modules() if isinstance(fn, torch.nn.Module) else ():
            if not isinstance(module, torch.jit.ScriptModule):
                before = partial(enter, path)
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
        yield


class _ScopedProgram(torch.fx.Interpreter):
    """An exported program is flat, but each node remembers the modules that it came from."""

    def run_node(self, node: torch.fx.Node) -> Any:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        if node.op != "call_function" or not modules:
            return super().run_node(node)
        path, kind = modules[-1]
        with record_function(scope_name(path, getattr(kind, "__name__", kind).rpartition(".")[2])):
            return super().run_node(node)
