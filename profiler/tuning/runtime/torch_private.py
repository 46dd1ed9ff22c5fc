"""The parts of torch's private API that applying a plan needs."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_flatten, tree_map_only

__all__ = ["make_fx", "tree_flatten", "tree_map_only"]

# This turns autocast off for every device, and is much quicker to enter than torch.autocast.
autocast_disabled = torch._C._DisableAutocast
# Inside a backward pass, this says whether it was called with `retain_graph`.
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# Inside a backward pass's hook, this returns the node that the hook is on.
running_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
# This says whether torch's profiler is recording this thread's ops.
is_being_profiled = torch._C._autograd._profiler_enabled
# This reads the counter that most in-place updates of a tensor increment.
version_of = attrgetter("_version")

GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)
# A module keeps its parameters, its buffers and its submodules in dicts with these names.
MEMBER_DICTS = ("_parameters", "_buffers", "_modules")
STATE_DICT_SETTINGS = (
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def forward_hook_dicts(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Returns the live dicts of a module's forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def is_being_traced() -> bool:
    """Returns whether a compiler, a tracer or a transform such as vmap needs to see every op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def graph_being_traced() -> torch.fx.Graph | None:
    """Returns the graph that `make_fx` is adding nodes to."""
    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


def running_modules() -> Iterator[torch.nn.Module]:
    """Yields the modules that this thread is inside, the innermost first. It needs no hooks."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def reload_script_module(module: Any) -> Any:
    """Returns a copy of a TorchScript module. `torch.jit.load` is not public in every version."""
    jit: Any = torch.jit
    return jit._serialization.load(io.BytesIO(module.save_to_buffer()))


def op_schema(node: torch.fx.Node) -> Any:
    """Returns the schema of the ATen op that a node calls, or None for any other node."""
    return getattr(node.target, "_schema", None)


def tracing_through_compiled_code() -> AbstractContextManager[object]:
    """Returns a context in which a function that torch.compile has wrapped is traced as written."""
    config = import_module("torch._dynamo.config")
    context: AbstractContextManager[object] = config.patch(error_on_nested_fx_trace=False)
    return context


def inductor_settings(**settings: object) -> AbstractContextManager[object]:
    """Returns a context in which these entries of Inductor's configuration are changed."""
    context: AbstractContextManager[object] = import_module("torch._inductor.config").patch(
        settings
    )
    return context


def compile_with_inductor(
    graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    """Compiles an ATen graph without Dynamo. The result is kept in Inductor's cache on disk."""
    compiled: Callable[..., Sequence[torch.Tensor]] = import_module(
        "torch._inductor"
    ).standalone_compile(graph, list(examples), dynamic_shapes="from_example_inputs")
    return compiled


def compile_for_training(
    graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor], **settings: object
) -> Callable[..., Any]:
    """Compiles both passes of a graph from Dynamo, with these settings of Inductor's."""
    # By default, torch takes the backward pass to run under the forward pass's autocast, and gives
    # a checkpoint other random numbers than eager mode does.
    as_in_eager = {"backward_pass_autocast": "off", "graphsafe_rng_functionalization": False}
    with import_module("torch._functorch.config").patch(as_in_eager):
        compiled: Callable[..., Any] = import_module("torch._inductor").compile(
            graph, list(examples), settings
        )
    return compiled


def dynamo_for_training() -> AbstractContextManager[object]:
    """Returns a context in which Dynamo notices changes to a module, and splits no graph for DDP.

    By default it misses a new hook. Torch 2.11 also misses a parameter that has been unfrozen, or
    converted to another dtype or layout.
    """
    context: AbstractContextManager[object] = import_module("torch._dynamo.config").patch(
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        optimize_ddp=False,
    )
    return context


def is_plain_backward(grad: torch.Tensor) -> bool:
    """Returns whether this backward pass has neither `is_grads_batched` nor `create_graph`."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
    return not (is_batched or torch.is_grad_enabled())


def base_of(x: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that autograd knows this one as a view of, or else the tensor itself."""
    return x if x._base is None else x._base


def sets_grad_mode(node: torch.fx.Node) -> bool:
    """Returns whether a node from Dynamo begins or ends a block such as `no_grad`."""
    return node.target is torch._C._set_grad_enabled


def is_recomputed() -> bool:
    """Returns whether this call is inside a checkpoint, or other hooks for saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or torch._C._current_graph_task_id() != -1


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Makes the CUDA graphs that are captured inside it allocate cuBLAS's workspace in their pool.

    Torch frees the shared workspaces whenever `mode="reduce-overhead"` records, and in torch 2.13
    when any graph of the same stream is destroyed. A graph that had one would then crash.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def stream_if_current(device: int) -> int | None:
    """Returns the handle of this card's current stream, or None if another card is current."""
    is_current = device == torch._C._cuda_getDevice()
    return torch._C._cuda_getCurrentRawStream(device) if is_current else None


def clone_all(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copies many tensors with a few kernels."""
    return torch._foreach_mul(tensors, 1) if tensors else []
