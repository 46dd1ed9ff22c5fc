"""Temporary hooks around each module of a workload."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from profiler.torch_compat import is_compiled


@contextmanager
def module_hooks(
    fn: object, enter: Callable[..., None], leave: Callable[..., None]
) -> Iterator[None]:
    """Calls `enter(path, module, inputs)` before each module runs, and `leave` after it.

    Scripted modules refuse hooks, so they are left out. So is what lies inside a tuned module,
    which a hook would make run uncompiled, and a compiled one, which would compile again.
    """
    modules = [*fn.named_modules()] if isinstance(fn, torch.nn.Module) else []
    tuned = [module for _, module in modules if hasattr(type(module), "_fuseprof_runners")]
    inside = {inner for module in tuned for inner in module.modules() if inner is not module}
    compiled = [module for _, module in modules if is_compiled(module)]
    inside.update(inner for module in compiled for inner in module.modules())
    with ExitStack() as stack:
        for path, module in modules:
            if module not in inside and not isinstance(module, torch.jit.ScriptModule):
                before = partial(enter, path)
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
        yield
