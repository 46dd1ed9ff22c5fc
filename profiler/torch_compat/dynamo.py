"""Dynamo and AOTAutograd, with settings that reach no other call."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch

from profiler.torch_compat import example_sizes, make_fx


def compile_lock() -> Any:
    """Returns the lock that Dynamo holds while it compiles.

    In torch 2.11 the compilers' settings belong to the whole process, so they change only under it.
    """
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


@contextmanager
def keeping_error_checks() -> Iterator[None]:
    """Stops torch 2.11 from dropping the op that raises linalg's errors, whose result is unused."""
    from torch._higher_order_ops import effects

    with ExitStack() as stack:
        if not effects._get_effect(name := "aten::_linalg_check_errors"):
            stack.callback(
                effects._register_effectful_op(name, effects._EffectType.ORDERED).destroy
            )
        yield


class TensorChanged(Exception):
    """A weight's dtype, shape or strides are not those that were traced. Nothing has run yet."""


def with_dynamo(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    may_compile: Callable[[], bool],
    on_error: Callable[[Exception], None],
    quick_guards: bool,
    any_size: bool,
) -> Callable[..., Any]:
    """Does what torch.compile does, with settings that reach no other call.

    Sizes are fixed, or with `any_size` they are all symbols.

    A frame whose guards fail runs uncompiled unless `may_compile`, and so does one whose compiling
    raises. If the input is at fault, the model then raises its own error.

    Dynamo's guards on the weights take half of a small model's host time. With `quick_guards`, a
    call that is one graph has them checked in a single pass instead, which raises `TensorChanged`.
    """
    from torch._dynamo import config, optimize, trace_rules
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
    from torch.fx.experimental import _config

    shape_config: Any = _config
    settings = {
        "automatic_dynamic_shapes": False,
        "assume_static_by_default": not any_size,
        "specialize_float": True,
        # These count by code object, so other models of the same class would use them up.
        "recompile_limit": 4096,
        "accumulated_recompile_limit": 4096,
        # By default Dynamo misses a new hook. Torch 2.11 also misses a parameter that has been
        # unfrozen, or converted to another dtype or layout.
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "skip_fsdp_guards": False,
        "optimize_ddp": False,
    }
    if sys.version_info < (3, 12):
        # There, torch 2.11's shortcut through the guards can read freed memory (pytorch#188103).
        settings["use_recursive_dict_tags_for_guards"] = False
    outermost: list[ExitStack] = []  # This is filled while that frame compiles.

    def on_graph(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
        is_whole = outermost and not graph.compile_subgraph_reason.graph_break
        is_plain = all(isinstance(x, torch.Tensor | torch.SymInt) for x in examples)
        if not (quick_guards and is_whole and is_plain):
            return backend(graph, examples)  # type: ignore[no-any-return]
        outermost[0].enter_context(config.patch(skip_tensor_guards_with_matching_dict_tags=True))
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        return _with_tensor_guards(backend(graph, examples), traced)

    context: Any = optimize(on_graph)
    convert = context.callback

    def callback(frame: Any, *args: Any) -> Any:
        if trace_rules.check(frame.f_code):  # This is one of torch's own, which is never compiled.
            return convert(frame, *args)
        try:
            if may_compile():
                with compile_lock(), config.patch(settings), ExitStack() as stack:
                    stack.enter_context(warnings.catch_warnings(action="ignore"))
                    # Two sizes that happen to be equal must not have to stay so.
                    stack.enter_context(shape_config.patch(use_duck_shape=False))
                    if any_size:
                        stack.enter_context(_choosing_libraries_freely())
                    stack.enter_context(_breaking_at_custom_gradients())
                    outermost[:] = [stack] if frame.f_code is function.__code__ else []
                    return convert(frame, *args)
        except Exception as error:
            on_error(getattr(error, "inner_exception", error))  # Dynamo wraps a backend's errors.
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), False)

    vars(callback)["_torchdynamo_orig_backend"], context.callback = convert, callback
    return context(function)  # type: ignore[no-any-return]


def _choosing_libraries_freely() -> Any:
    """Keeps the sizes at which torch changes its library for a convolution out of the guards.

    Tracing asks for the library only to learn the result's layout, which seldom depends on it.
    """
    from unittest.mock import patch

    select = torch._C._select_conv_backend

    def unguarded(input: Any, weight: Any, *args: Any, **keywords: Any) -> Any:
        shapes = getattr(getattr(input, "fake_mode", None), "shape_env", None)
        # Among a CPU's own kernels, only the plain 2-d one keeps channels last.
        is_plain = input.dim() < 5 and max(keywords.get("dilation", [1])) == 1
        is_last = any(example_sizes(it.stride())[-1] != 1 for it in (input, weight))
        is_free = shapes and (input.is_cuda or is_plain or not is_last)
        with shapes.suppress_guards() if shapes and is_free else ExitStack():
            return select(input, weight, *args, **keywords)

    return patch.object(torch._C, "_select_conv_backend", unguarded)


def _breaking_at_custom_gradients() -> Any:
    """Leaves an `autograd.Function` out of the graph, where its second derivative would be lost."""
    from unittest.mock import patch

    from torch._dynamo.exc import unimplemented
    from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

    def refuse(*_: object) -> None:
        unimplemented(
            gb_type="autograd.Function", context="", explanation="It runs as written.", hints=[]
        )

    return patch.object(AutogradFunctionApplyVariable, "call_function", refuse)


def _with_tensor_guards(fn: Callable[..., Any], traced: Sequence[Any]) -> Callable[..., Any]:
    """Sizes and strides that were traced as symbols may change, within Dynamo's own guards."""
    guards: Any = None
    is_tensor = [*map(torch.is_tensor, traced)]
    varies = [
        [any(type(it) is not int for it in axis) for axis in zip(x.shape, x.stride(), strict=True)]
        for x in compress(traced, is_tensor)
    ]

    def fixed(tensors: Sequence[Any], read: Callable[..., Any]) -> list[list[int | None]]:
        return [
            [None if any(axes[at : at + 1]) else it for at, it in enumerate(read(x))]
            for x, axes in zip(tensors, varies, strict=True)
        ]

    def guarded(*inputs: Any) -> Any:
        nonlocal guards
        if guards is None:
            make: Any = torch._C._dynamo.guards.TensorGuards
            tensors = [*compress(inputs, is_tensor)]
            sizes, strides = fixed(tensors, torch.Tensor.size), fixed(tensors, torch.Tensor.stride)
            guards = make(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        elif not guards.check(*compress(inputs, is_tensor)):
            raise TensorChanged
        return fn(*inputs)

    return guarded


def with_aten_graph(
    graph: torch.fx.GraphModule,
    examples: Sequence[torch.Tensor],
    compiler: Callable[[torch.fx.GraphModule], Callable[..., Any]],
) -> Callable[..., Any]:
    """Returns a function like a graph from Dynamo, which needs no gradient.

    `compiler` gets it as ATen ops, of which only the last may write in place, to the inputs.
    """
    from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func

    def boxed(aten_graph: torch.fx.GraphModule, _: Any) -> Any:
        return make_boxed_func(compiler(aten_graph))

    compile_graph: Any = aot_module_simplified
    return compile_graph(graph, [*examples], boxed, keep_inference_input_mutations=True)  # type: ignore[no-any-return]


def trace_with_symbols(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], symbolic: Sequence[Any]
) -> tuple[torch.fx.GraphModule, list[Any]]:
    """Traces a function of real tensors and then of fake values from Dynamo, whose sizes vary.

    Returns the graph of ATen ops, and its fake inputs.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext

    mode: Any = TracingContext.get().fake_mode
    examples = [*(mode.from_tensor(x, static_shapes=True) for x in tensors), *symbolic]
    with mode, enable_python_dispatcher():
        return make_fx(function, "real")(*examples), examples
