"""All use of torch's private API, and everything that differs between its versions.

When a new torch breaks fuseprof, look here first.
"""

import gc
import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from types import FrameType, ModuleType
from typing import IO, TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import register_pytree_node, tree_map_only
from torch.utils._pytree import tree_leaves as tree_leaves

if TYPE_CHECKING:  # Importing these starts the CUDA driver, which a user's script must do itself.
    from torch.utils.benchmark import Measurement, Timer

ConvolutionModule = torch.nn.modules.conv._ConvNd
# The public `record_function` would add 25 µs to the op around it. The text is for generated code.
FAST_RECORD_FUNCTION = "torch._C._profiler._RecordFunctionFast"
fast_record_function = torch._C._profiler._RecordFunctionFast
CONVOLUTION_OPS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)

# This turns autocast off for every device, and is much quicker to enter than torch.autocast.
autocast_disabled = torch._C._DisableAutocast
# Inside a backward pass, this says whether it was called with `retain_graph`.
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# Inside a backward pass's hook, this returns the node that the hook is on.
running_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
# This reads the counter that most in-place updates of a tensor increment.
version_of = attrgetter("_version")

_EXPECTED_WARNINGS = (
    r"`torch\.jit\.\w+` is deprecated|.*with_modules.* is deprecated|.*Profiler clears events"
)

# In torch 2.16, `torch.jit.script` and its kin are gone, but the modules that define them remain.
_jit: Any = torch.jit


def ignore_expected_warnings() -> None:
    """Hides the warnings that some versions give about fuseprof's own use of torch."""
    warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)


def map_tensors(fn: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    """Returns a copy of nested tuples, lists and dicts with `fn` applied to each tensor."""
    return tree_map_only(torch.Tensor, fn, nested)


def treat_as_dict(kind: type[dict[str, Any]]) -> None:
    """Makes `map_tensors` and its kin look inside this subclass of dict, and keep its type."""
    register_pytree_node(
        kind,
        lambda it: ([*it.values()], [*it]),
        lambda values, keys: kind(zip(keys, values, strict=True)),
    )


def time_block(timer: "Timer", calls: int) -> float:
    """Returns the seconds that this many calls take.

    Timer's public methods warm up again before each sample, which triples a slow case's cost.
    """
    return timer._timeit(calls)


def measurement_of(calls_per_block: int, block_times_s: list[float]) -> "Measurement":
    """Returns torch.utils.benchmark's statistics for these blocks."""
    from torch.utils.benchmark.utils.common import Measurement, TaskSpec

    return Measurement(calls_per_block, block_times_s, TaskSpec("call()", ""))


def is_deterministic() -> bool:
    """Returns whether either of torch's two flags asks for deterministic convolutions."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def convolutions_allow_tf32() -> bool:
    """Reads the flag through `fp32_precision`, the one getter that is right however it was set."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32")


def matmuls_allow_tf32() -> bool:
    """Returns whether float32 matrix products on a GPU may use TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def set_tf32(allowed: bool) -> None:
    """Allows or forbids TF32 for convolutions and matrix products."""
    backends: Any = torch.backends
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = allowed
    # Off, those flags leave the choice to `torch.backends.fp32_precision`, which may be "tf32".
    for owner in (
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    ):
        if not allowed and owner.fp32_precision == "tf32":
            owner.fp32_precision = "ieee"


@contextmanager
def preserve_backend_flags() -> Iterator[None]:
    """Restores each flag that affects the choice of kernels."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    # Torch keeps the older TF32 flags apart from `fp32_precision`, and their getters raise if the
    # two disagree. Setting an older one sets both, so those are restored first.
    precisions = (cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul)
    flags = [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(_accessors(cudnn, n) for n in ("allow_tf32", "enabled", "benchmark", "deterministic")),
        *(_accessors(owner, "fp32_precision") for owner in (backends, cudnn, *precisions)),
    ]
    saved = [_flag_value(get) for get, _ in flags]
    try:
        yield
    finally:
        for (get, set_), value in zip(flags, saved, strict=True):
            # Setting a precision, even to its current value, changes what the older getters do.
            if value is not None and _flag_value(get) != value:
                set_(value)


@contextmanager
def cudnn_disabled(disabled: bool = True) -> Iterator[None]:
    """Turns cuDNN off. Unlike `cudnn.flags`, this leaves the other flags alone."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.enabled = cudnn.enabled, cudnn.enabled and not disabled
    try:
        yield
    finally:
        cudnn.enabled = before


def _accessors(owner: object, name: str) -> tuple[Any, Any]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _flag_value(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:
        return None


def can_tear_down_cupti() -> bool:
    """Returns whether CUPTI can be removed after a trace. Before CUDA 12.6, that can crash."""
    return tuple(map(int, (torch.version.cuda or "0").split(".")[:2])) >= (12, 6)


@contextmanager
def without_lazy_inductor_import() -> Iterator[None]:
    """Stops a starting profiler from importing Inductor, which takes seconds.

    The profiler only asks whether torch has the attribute `_inductor`, but asking imports it.
    """
    lazy_modules: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy_modules & {"_inductor"}
    lazy_modules -= hidden
    try:
        yield
    finally:
        lazy_modules |= hidden


def all_threads_config() -> Any:
    """Returns the profiler's `experimental_config` that records the ops of every thread."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def start_recording(profiler: Any) -> None:
    """Ends the warm-up of a profiler on which `prepare_trace` has been called."""
    with without_lazy_inductor_import():
        profiler.start_trace()


def is_profiling() -> bool:
    """Returns whether a torch profiler is recording."""
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def profiler_starts() -> list[tuple[type, str]]:
    """Lists the methods through which every kind of torch profiler begins.

    Each one ends through its class's `__exit__`.
    """
    kinds = torch.autograd.profiler
    legacy = torch.autograd.profiler_legacy.profile
    entered = [(kind, "__enter__") for kind in (kinds.emit_nvtx, kinds.emit_itt, legacy)]
    return [(kinds.profile, "_prepare_trace"), *entered]


def end_open_ranges() -> None:
    """Ends each `record_function` that is open. Leaving its block later does nothing.

    A range that begins in one recording and ends in another writes to memory that torch has freed.
    """
    kind = torch.profiler.record_function
    for each in gc.get_referrers(kind):
        if type(each) is kind and (record := vars(each).get("record")) is not None:
            torch.ops.profiler._record_function_exit._RecordFunction(record)


def stop_recording_ops() -> None:
    """Keeps this thread's ops from a profiler that cannot be stopped, as after a fork."""
    torch._C._autograd._enable_record_function(False)


def in_backward_pass() -> bool:
    """Returns whether autograd's engine has called the caller, as it calls a gradient's hook."""
    return torch._C._current_graph_task_id() != -1


def backward_entry() -> tuple[ModuleType, str]:
    """Returns where to find the function that every backward pass goes through."""
    return torch.autograd, "_engine_run_backward"


def is_module_call(frame: FrameType) -> bool:
    """Returns whether this frame is torch's own, around a module's `forward`."""
    return frame.f_code is torch.nn.Module._wrapped_call_impl.__code__


def module_call_body() -> tuple[type, str]:
    """Returns where to find the method that runs a module's hooks and its `forward`."""
    return torch.nn.Module, "_call_impl"


def checkpoint_writer() -> type:
    """Returns the class through which `torch.save` opens a path, unseen by Python's `open`."""
    return torch.serialization._open_zipfile_writer_file


def data_loader_iterator() -> Any:
    """Returns the class whose `__next__` every DataLoader's batches come from."""
    return torch.utils.data.dataloader._BaseDataLoaderIter


def loader_settings(iterator: Any) -> tuple[int, int, bool]:
    """Returns a DataLoader iterator's workers, the batches that they load ahead, and if it pins."""
    workers = iterator._num_workers
    return workers, workers * getattr(iterator, "_prefetch_factor", 0), bool(iterator._pin_memory)


def never_compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that torch.compile calls as it is, without tracing it."""
    # Torch's decorator cannot take a method.
    return torch._disable_dynamo(lambda *args, **keywords: fn(*args, **keywords))


def is_compiled(module: torch.nn.Module) -> bool:
    """Returns whether torch.compile has wrapped the module or its `forward`."""
    forward = getattr(module, "forward", None)
    return hasattr(forward, "_torchdynamo_orig_callable") or is_compiled_in_place(module)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Returns whether `module.compile()` has been called."""
    call = vars(module).get("_compiled_call_impl")
    return hasattr(getattr(call, "beneath", call), "_torchdynamo_orig_callable")


def compile_like(copy: torch.nn.Module, original: torch.nn.Module) -> None:
    """Repeats `original.compile(…)`, with its options, on a deep copy, which has lost it."""
    cells = getattr(vars(original).get("_compiled_call_impl"), "__closure__", None) or ()
    context_class = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizeContext", ())
    for cell in cells:
        if isinstance(context := cell.cell_contents, context_class):
            copy._compiled_call_impl = context(copy._call_impl)


def around_each_call(
    module: torch.nn.Module, before: Callable[[], None], after: Callable[[], None]
) -> Callable[[], None]:
    """Calls `before` and `after` around each call of a module. Returns a function that undoes this.

    Unlike hooks, they run outside any compiled code, and so make nothing compile again.
    """
    name = "_compiled_call_impl"
    compiled = vars(module).get(name)

    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return (compiled or module._call_impl)(*args, **keywords)
        before()
        result = (compiled or module._call_impl)(*args, **keywords)
        after()
        return result

    def undo() -> None:
        if vars(module).get(name) is call:  # The module may have been compiled since.
            vars(module)[name] = compiled

    vars(module)[name], vars(call)["beneath"] = call, compiled
    return undo


def compiled_frames() -> int:
    """Returns a count that grows whenever Dynamo compiles. Under fullgraph, only graphs count."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    frames, stats = (counters.get(name, {}) for name in ("frames", "stats"))
    return int(frames.get("total", 0) + stats.get("unique_graphs", 0))


def dynamo_complaints() -> tuple[str | None, str | None, bool]:
    """Returns the last cause of a recompile, and the commonest of a graph break.

    The third item says whether Dynamo has reached its limit of recompiles.
    """
    if not (utils := sys.modules.get("torch._dynamo.utils")):
        return None, None, False
    failures: list[Any] = max(utils.guard_failures.values(), key=len, default=[])
    breaks = utils.counters.get("graph_break")
    gave_up = [*utils.counters.get("unimplemented", ()), *(breaks or ())]
    return (
        getattr(failures[-1], "reason", failures[-1]) if failures else None,
        breaks.most_common(1)[0][0] if breaks else None,
        any(re.search("recompile.limit", text, re.I) for text in gave_up),
    )


def distributed_store() -> Any:
    """Returns the key-value store of the default process group, or None if there is none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.distributed_c10d._get_default_store()
    return None


def cpu_allocations(call: Callable[[], object]) -> list[int]:
    """Runs `call`, and returns the bytes of each allocation and, negated, of each release."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def jit_script(fn: Callable[..., Any]) -> Any:
    """Does what `torch.jit.script` does."""
    return _jit._script.script(fn)


def jit_trace(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Does what `torch.jit.trace` does, without its own check and with containers allowed."""
    return _jit._trace.trace(fn, inputs, check_trace=False, strict=False)


def jit_freeze(module: Any) -> Any:
    """Does what `torch.jit.freeze` does."""
    return _jit._freeze.freeze(module)


def jit_optimize_for_inference(module: Any) -> Any:
    """Does what `torch.jit.optimize_for_inference` does."""
    return _jit._freeze.optimize_for_inference(module)


def jit_load(file: IO[bytes], device: torch.device | None = None) -> Any:
    """Does what `torch.jit.load` does."""
    return _jit._serialization.load(file, device)


def jit_cold_copy(module: Any) -> Any:
    """Saves and reloads a module, since scripting the same code again reuses its optimised plan."""
    return jit_load(io.BytesIO(module.save_to_buffer()))


def _tensor_constants(module: Any) -> list[Any]:
    nodes = module.graph.findAllNodes("prim::Constant") if hasattr(module, "forward") else []
    return [node for node in nodes if node.output().type().kind() == "TensorType"]


def jit_constants(module: Any) -> list[torch.Tensor]:
    """Returns the tensors that a module's graph holds, other than scalars. They are not copies."""
    return [tensor for node in _tensor_constants(module) if (tensor := node.t("value")).dim()]


def retype_jit_constants(module: Any) -> None:
    """Updates what a graph knows about its constants, after their dtype or layout has changed."""
    for node in _tensor_constants(module):
        node.output().inferTypeFrom(node.t("value"))


def autocast_traced_convolutions(module: Any, device_type: str, dtype: torch.dtype) -> None:
    """Writes autocast's casts into a traced graph.

    A trace holds `aten::_convolution`, which on a CPU is cast only by the JIT's optimiser.
    """
    if module.inlined_graph.findNode("aten::_convolution"):
        inline_jit_calls(module)
        with torch.autocast(device_type, dtype):
            torch._C._jit_pass_autocast(module.graph)  # type: ignore[attr-defined]


def last_jit_graph() -> Any:
    """Returns the graph that TorchScript last ran on this thread, or None."""
    return torch.jit.last_executed_optimized_graph()


def inline_jit_calls(module: Any) -> None:
    """Replaces each method call in a scripted module's graph with the method's body."""
    torch._C._jit_pass_inline(module.graph)


def nnc_has_llvm() -> bool:
    """Returns whether this build has LLVM, without which NNC fuses nothing on a CPU."""
    return bool(torch._C._llvm_enabled())


def inductor_modules() -> list[ModuleType]:
    """Lists the Python modules that Inductor has generated for whole graphs, oldest first."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return [module for module in getattr(cache, "modules", []) if hasattr(module, "call")]


@contextmanager
def watch_inductor(
    before: Callable[[torch.fx.Graph], Callable[[list[ModuleType]], None]],
) -> Iterator[None]:
    """Calls `before` with each graph that Inductor gets, and its result with the generated code.

    Meanwhile a C++ kernel gets the comment on its source nodes that the other kernels have.
    """
    from unittest.mock import patch

    from torch._inductor import compile_fx, utils, virtualized
    from torch._inductor.codegen.cpp import CppScheduling

    compile_graph, define_kernel, depth = compile_fx.compile_fx, CppScheduling.define_kernel, 0

    def watched(graph: torch.fx.GraphModule, *args: Any, **keywords: Any) -> Any:
        nonlocal depth
        after, earlier = None if depth else before(graph.graph), len(inductor_modules())
        depth += 1  # It calls itself again, to apply its options.
        try:
            compiled = compile_graph(graph, *args, **keywords)
        finally:
            depth -= 1
        if after:
            after(inductor_modules()[earlier:])
        return compiled

    def commented(scheduling: Any, code: str, nodes: Any, *args: Any, **keywords: Any) -> Any:
        wrapper = virtualized.V.graph.wrapper_code
        wrapper.make_comment(utils.get_kernel_metadata(nodes, wrapper)[0])
        return define_kernel(scheduling, code, nodes, *args, **keywords)

    with (
        patch.object(compile_fx, "compile_fx", watched),
        patch.object(CppScheduling, "define_kernel", commented),
    ):
        yield


def hook_dicts(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Returns the live dicts of a module's hooks, for both passes."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def has_global_hooks() -> bool:
    """Returns whether a hook is registered for all modules."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def is_sharded(module: torch.nn.Module) -> bool:
    """Returns whether FSDP manages this module's parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_being_traced() -> bool:
    """Returns whether a tracer, or a transform such as vmap, needs to see every op."""
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def is_plain_backward(grad: torch.Tensor) -> bool:
    """Returns whether this backward pass has neither `is_grads_batched` nor `create_graph`."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad)
    return not (is_batched or torch.is_grad_enabled())


def is_recomputed() -> bool:
    """Returns whether this call is inside a checkpoint, or other hooks for saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or in_backward_pass()


def allow_retaining(node: Any) -> None:
    """Lets a compiled graph's node run under `retain_graph`, after it has run without that.

    Torch takes a graph that was compiled with no donated buffers to have some.
    """
    metadata: Any = getattr(getattr(node, "_forward_cls", None), "metadata", None)
    if getattr(metadata, "bw_donated_idxs", ()) is None:
        metadata.bw_donated_idxs = []


def base_of(x: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that autograd knows this one as a view of, or else the tensor itself."""
    return x if x._base is None else x._base


def borrowed(x: torch.Tensor) -> torch.Tensor:
    """Returns an alias of a tensor that does not own its memory, and so lets it be freed."""
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def clone_all(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copies many tensors with a few kernels."""
    return torch._foreach_mul(tensors, 1) if tensors else []


def stream_if_current(device: int) -> int | None:
    """Returns the handle of this card's current stream, or None if another card is current."""
    is_current = device == torch._C._cuda_getDevice()
    return torch._C._cuda_getCurrentRawStream(device) if is_current else None


def close_graph_pool(device: torch.device, pool: Any) -> None:
    """Stops the allocator from using a pool, which a capture that fails leaves open."""
    with suppress(RuntimeError):  # The capture has closed it.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def op_schema(node: torch.fx.Node) -> Any:
    """Returns the schema of the ATen op that a node calls, or None for any other node."""
    return getattr(node.target, "_schema", None)


def written_arguments(op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Returns those arguments of a call of an ATen op that it writes to."""
    arguments = op._schema.arguments
    given = dict(zip((it.name for it in arguments), args, strict=False)) | keywords
    return [given.get(it.name) for it in arguments if it.alias_info and it.alias_info.is_write]


def sets_grad_mode(node: torch.fx.Node) -> bool:
    """Returns whether a node from Dynamo begins or ends a block such as `no_grad`."""
    return node.target is torch._C._set_grad_enabled


def make_fx(function: Callable[..., Any], tracing_mode: str) -> Callable[..., torch.fx.GraphModule]:
    """Does what torch's `make_fx` does. The function may use real constants."""
    from torch.fx.experimental import proxy_tensor

    tracer: Any = proxy_tensor.make_fx
    return tracer(function, tracing_mode=tracing_mode, _allow_non_fake_inputs=True)  # type: ignore[no-any-return]


def example_sizes(sizes: Sequence[Any]) -> list[int]:
    """Returns the values that these sizes have in the call that is traced. It adds no guard."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def graph_being_traced() -> torch.fx.Graph | None:
    """Returns the graph that `make_fx` is adding nodes to."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return mode.tracer.graph if (mode := get_proxy_mode()) else None
