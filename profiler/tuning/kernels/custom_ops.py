"""Defines the custom ops through which a compiler and a trace see our own kernels."""

from collections.abc import Callable
from typing import Any

import torch

from profiler.torch_compat import is_profiling

# Each of these skips torch's dispatcher, which takes the host as long as a launch, unless a trace
# is to show the op.
FUNCTION_OF_OP: dict[Any, Callable[..., Any]] = {}


def custom_op(
    name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Returns `torch.ops.fuseprof.NAME`. `fake` returns an empty tensor like its result."""
    # Files that version 0.1 emitted define ops too, and the first definition in a process stands.
    # An op whose arguments change, or whose kernel takes another weight or more constants, needs a
    # new name. A kernel's new constants need defaults.
    if not hasattr(torch.ops.fuseprof, name):
        qualified = f"fuseprof::{name}"
        torch.library.define(qualified, schema, tags=(torch.Tag.needs_exact_strides,))
        torch.library.impl(qualified, "default", function)
        torch.library.register_fake(qualified, fake)
    op = getattr(torch.ops.fuseprof, name).default
    if op not in FUNCTION_OF_OP:

        def run_kernel_op(*arguments: Any) -> Any:
            return (op if is_profiling() else function)(*arguments)

        FUNCTION_OF_OP[op] = run_kernel_op
        # The code that Inductor generates calls it by this name.
        setattr(torch.ops.fuseprof, f"{name}_directly", run_kernel_op)
    return op
