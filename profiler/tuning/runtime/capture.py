"""Records what a call does, as a graph of ATen ops in which none is in-place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from profiler.tuning.runtime.flattening import (
    CallSignature,
    FlatCall,
    Unflatten,
    flatten_call,
    tensors_of,
    unflattener,
)
from profiler.tuning.runtime.origins import Retracing, set_origin
from profiler.tuning.runtime.torch_private import (
    autocast_disabled,
    graph_being_traced,
    make_fx,
    op_schema,
    reload_script_module,
    running_modules,
    tracing_through_compiled_code,
)

DEPENDS_ON_DATA = "what it does depends on the values in a tensor"


class Captured(NamedTuple):
    """One call of a module, as a graph from its input tensors to a list of its output tensors."""

    graph: GraphModule
    call: FlatCall
    signature: CallSignature
    examples: list[Tensor]
    output_strides: list[tuple[int, ...]]
    unflatten_output: Unflatten
    sources: list[Tensor]  # The graph's constants are copies of these.

    @property
    def tensors(self) -> list[Tensor]:
        """A description of each tensor that the call computes with. They hold no values."""
        return tensors_of([node.meta.get("val") for node in self.graph.graph.nodes])


def op_name(node: Node) -> str:
    """Returns the name of a node's op without its overload, such as "add"."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def capture(module: Any, args: Sequence[Any], keywords: Mapping[str, Any] = {}) -> Captured:
    """Traces one call under the current autocast. The graph holds its own copy of the weights.

    Raises ValueError, with the reason, if the graph would be right for this input alone.
    """
    tensors, signature = flatten_call(args, keywords)
    if not tensors:
        raise ValueError("it takes no tensor")
    if isinstance(module, torch.jit.ScriptModule):
        # A warmed module may run fused kernels that leave no op, so a fresh copy is traced.
        module = reload_script_module(module)
    examples = [x.detach().clone() for x in tensors]
    device_type = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
    unflatten_inputs = unflattener((tuple(args), dict(keywords)))
    call = FlatCall(module, unflatten_inputs, device_type, signature.autocast)
    graph, result = _trace(call, examples)
    unflatten_output = unflattener(result)
    if not tensors_of(result):
        raise ValueError("it returns no tensor")
    sources = [getattr(graph, name) for name in _constant_names(graph)]
    if mutates(graph):
        with autocast_disabled():  # The graph has its casts already.
            graph = make_fx(torch.func.functionalize(Retracing(graph).run))(*examples)
    _refuse_unsafe_ops(graph)
    for name in _constant_names(graph):
        constant = getattr(graph, name).detach().clone()
        delattr(graph, name)
        setattr(graph, name, constant)
    strides = [y.stride() for y in tensors_of(result)]
    return Captured(graph, call, signature, examples, strides, unflatten_output, sources)


class _RefuseValueReads(TorchFunctionMode):
    """Tracing refuses `item` and `bool` by itself, but it would record these as constants."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in ("tolist", "numpy", "__array__"):
            raise ValueError(f"{DEPENDS_ON_DATA} ({name})")
        return func(*args, **(kwargs or {}))


class _NoteOrigins(TorchFunctionMode):
    """Notes the innermost module around each op. The parts of a scripted module cannot be seen."""

    def __init__(self, root: Any) -> None:
        is_eager = isinstance(root, torch.nn.Module) and not isinstance(
            root, torch.jit.ScriptModule
        )
        modules = root.named_modules() if is_eager else ()
        self._origins = {id(module): (path, type(module).__name__) for path, module in modules}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if graph := graph_being_traced():
            origins = (self._origins.get(id(module)) for module in running_modules())
            set_origin(graph, next(filter(None, origins), None))
        return result


def _trace(call: FlatCall, examples: list[Tensor]) -> tuple[GraphModule, Any]:
    results = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        with _RefuseValueReads(), _NoteOrigins(call.module):
            results.append(call(*tensors))
        return tensors_of(results)

    try:
        with torch.jit.optimized_execution(False), tracing_through_compiled_code():
            return make_fx(flat)(*examples), results.pop()
    except RuntimeError as error:
        if "value out of a tracing tensor" in str(error):
            raise ValueError(DEPENDS_ON_DATA) from None
        if "TorchScript interpreter" in str(error):  # It drops Python's own message.
            message = f"its TorchScript cannot be captured; perhaps {DEPENDS_ON_DATA}"
            raise ValueError(message) from None
        raise


def _constant_names(graph: GraphModule) -> list[str]:
    return list(dict.fromkeys(node.target for node in graph.graph.find_nodes(op="get_attr")))


def mutates(graph: GraphModule) -> bool:
    """Returns whether any op of the graph writes in place."""
    return any(schema and schema.is_mutable for schema in map(op_schema, graph.graph.nodes))


def _refuse_unsafe_ops(graph: GraphModule) -> None:
    if mutates(graph):
        raise ValueError("it writes to its inputs or to its own state")
    for node in graph.graph.nodes:
        if _sized_by_data(node):
            raise ValueError(f"{DEPENDS_ON_DATA} ({op_name(node)})")
        if "batch_norm" in op_name(node) and node.args[3] is not None and node.args[5] is True:
            raise ValueError("a batch norm is in training mode; call eval() on it")


def _sized_by_data(node: Node) -> bool:
    if op_name(node) == "index":  # Indexing has a dynamic shape only if an index is a mask.
        masks = [each.meta["val"].dtype for each in node.all_input_nodes[1:]]
        return torch.bool in masks or torch.uint8 in masks
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
