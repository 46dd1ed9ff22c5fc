"""Inductor, with the passes and settings that make it compute what eager mode does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def _copy_offset_views(graph: torch.fx.Graph) -> None:
    """Inductor's `as_strided` drops its operand's offset, so such an operand is copied first."""

    def extent(x: torch.Tensor) -> tuple[int, int]:
        """Returns the number of elements, and the distance from the first to the last."""
        return x.numel(), sum(
            (size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)
        )

    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        source: Any = node.args[0]
        x, has_own_offset = source.meta["val"], any(it is not None for it in node.args[3:])
        if x.storage_offset() and not has_own_offset and extent(x) == extent(node.meta["val"]):
            # The clone makes the copy. `copy_strided` only gives it the view's strides.
            copies = [
                (torch.ops.aten.clone.default,),
                (torch.ops.prims.copy_strided.default, x.stride()),
            ]
            for op, *args in copies:
                with graph.inserting_before(node), x.fake_mode:
                    source, x = graph.call_function(op, (source, *args)), op(x, *args)
                source.meta["val"] = x
            node.update_arg(0, source)


def _copy_overwritten_inputs(graph: torch.fx.Graph) -> None:
    """Has a backward pass read a copy of each input that the forward pass overwrites.

    Torch would save the input itself, such as a spectral norm's vector, and compute the gradients
    from its new values.
    """
    from torch.utils.checkpoint import CheckpointPolicy

    tangents = [it for it in graph.find_nodes(op="placeholder") if "tangents" in str(it.target)]
    in_backward, read_by_backward = set(tangents), set[torch.fx.Node]()
    for node in graph.nodes:
        if node.op != "output" and in_backward.intersection(node.all_input_nodes):
            in_backward.add(node)
    for node in reversed(graph.nodes):
        if node in in_backward or read_by_backward.intersection(node.users):
            read_by_backward.add(node)
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        x: Any = write.args[0]
        readers = [it for it in x.users if it in read_by_backward and it is not write]
        if readers and x.op == "placeholder" and write not in in_backward:
            with graph.inserting_before(min(readers)), x.meta["val"].fake_mode:
                copy = graph.call_function(torch.ops.aten.clone.default, (x,))
                copy.meta.update(val=x.meta["val"].clone(), recompute=CheckpointPolicy.MUST_SAVE)
            for reader in readers:
                reader.replace_input_with(x, copy)


def _call_own_ops_directly(graph: torch.fx.Graph) -> None:
    """Has the generated code call `torch.ops.fuseprof.NAME_directly` in the place of our ops."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def lower(fallback: Callable[..., Any], name: str, *args: Any, **keywords: Any) -> Any:
        y = fallback(*args, **keywords)
        if V.graph.current_node.meta.get("is_called_directly"):  # Other compiles are left alone.
            made = (it for it in reversed(V.graph.operations) if isinstance(it, ir.FallbackKernel))
            next(made).python_kernel_name = f"torch.ops.fuseprof.{name}"
        return y

    for node in graph.nodes:
        if getattr(op := node.target, "namespace", None) == "fuseprof":
            node.meta["is_called_directly"] = True
            if not isinstance(lowering.lowerings.get(op), partial):
                name = f"{op.overloadpacket.__name__}_directly"
                lowering.lowerings[op] = partial(lower, lowering.fallback_handler(op), name)
                lowering.needs_realized_inputs.add(op)


def with_own_passes(settings: dict[str, object]) -> dict[str, object]:
    """Adds the passes above to Inductor's settings.

    The copies must follow Inductor's own passes, which can replace a clone by what it copied.
    """
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __init__(self, *changes: Callable[[torch.fx.Graph], None]) -> None:
            self._changes = changes

        def __call__(self, graph: torch.fx.Graph) -> None:
            for change in self._changes:
                change(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

    return {
        **settings,
        "joint_custom_post_pass": Pass(_copy_overwritten_inputs),
        "post_grad_custom_post_pass": Pass(_copy_offset_views, _call_own_ops_directly),
    }


def compile_workers() -> Any:
    """Starts Inductor's worker processes if need be. Returns their pool, or None until it is up."""
    from torch._inductor.async_compile import AsyncCompile

    return AsyncCompile.process_pool() if AsyncCompile.use_process_pool() else None


def is_random_op(node: torch.fx.Node) -> bool:
    """Returns whether an ATen op draws numbers. Attention has that tag even with no dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and "attention" not in str(node.target)


def compile_for_inference(
    graph: torch.fx.GraphModule, examples: Sequence[Any], **settings: object
) -> Callable[..., Any]:
    """Compiles an ATen graph with these settings of Inductor's. The result is cached on disk.

    Fake examples must be those of the graph that Dynamo is compiling, whose symbols they have.
    """
    from unittest.mock import patch

    from torch._inductor import config, exc, standalone_compile

    if torch.__version__ < "2.13" and sum(map(is_random_op, graph.graph.nodes)) > 1:
        # Each of these would let it run the random ops in another order.
        settings |= {
            "reorder_for_locality": False,
            "reorder_for_peak_memory": False,
            "max_fusion_size": 1,
        }
    is_fake = any(hasattr(x, "fake_mode") for x in examples)
    shapes: Any = "from_tracing_context" if is_fake else "from_example_inputs"
    # Inductor describes an op that it has not met, for a log that is off. That text holds each op
    # before it once for every path, which among dense concatenations takes hours.
    describe = staticmethod(lambda op, *_: str(op))
    with (
        config.patch(with_own_passes(settings)),
        patch.object(exc.OperatorIssue, "operator_str", describe),
    ):
        return standalone_compile(graph, [*examples], dynamic_shapes=shapes)


def compile_for_training(
    graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor], **settings: object
) -> Callable[..., Any]:
    """Compiles both passes of a graph from Dynamo, with these settings of Inductor's."""
    from torch import _inductor
    from torch._functorch import config

    # By default, torch takes the backward pass to run under the forward pass's autocast, gives a
    # checkpoint other random numbers than eager mode does, and cannot retain the graph.
    as_in_eager = {
        "backward_pass_autocast": "off",
        "graphsafe_rng_functionalization": False,
        "donated_buffer": False,
    }
    with config.patch(as_in_eager):
        return _inductor.compile(graph, [*examples], with_own_passes(settings))  # type: ignore[no-any-return]


@contextmanager
def library_gradients() -> Iterator[None]:
    """Has Inductor call the library for a convolution's gradients, as torch 2.11's always does.

    Torch 2.13's own way fixes the sizes, so that each new one is compiled for.
    """
    from torch._inductor import lowering

    op = torch.ops.aten.convolution_backward.default
    # `patch.dict` would also drop the entries that Inductor adds meanwhile.
    own, lowering.lowerings[op] = lowering.lowerings[op], lowering.fallback_handler(op, False)
    try:
        yield
    finally:
        lowering.lowerings[op] = own
