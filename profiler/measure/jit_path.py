"""The path that a call takes through a TorchScript graph."""

from collections.abc import Iterator
from typing import Any

GROUPS = {"prim::TensorExprGroup": "NNC", "prim::oneDNNFusionGroup": "oneDNN"}

_WRAPPERS = ("prim::DifferentiableGraph", "prim::TensorExprDynamicGroup")
_CHECKS = ("prim::TypeCheck", "prim::RequiresGradCheck")
_GUARDS = (*_CHECKS, "prim::TensorExprDynamicGuard", "prim::oneDNNFusionGuard")
CASTS = ("aten::_autocast_to_reduced_precision", "aten::_autocast_to_full_precision")
_CARRIERS = (*_CHECKS, *CASTS, "aten::to_dense", "aten::to_mkldnn", "prim::BroadcastMKLDNNTensors")
_NO_DATA = (*_GUARDS, "aten::size", "aten::dim", "prim::dtype", "prim::device")
UNKNOWN = object()


class GraphPath:
    """A branch is known if it is a fuser's guard, or turns on an attribute of the module."""

    def __init__(self, graph: Any, module: Any) -> None:
        self._self, self._module = next(graph.inputs(), None), module
        self._taken: set[Any] = set()  # blocks
        self._reached: set[Any] = set()
        # The nodes that make tensors, in order, and whether each runs exactly once a call
        self.nodes: dict[Any, bool] = {}
        self._walk(graph, once=True)

    def value(self, value: Any) -> Any:
        """A constant or an attribute, or else UNKNOWN."""
        node, typed = value.node(), value.type().kind()
        if typed == "NoneType":
            return None
        if node.kind() == "prim::Constant":
            return value.toIValue()
        if node.kind() == "prim::GetAttr":
            return getattr(self.value(node.input()), node.s("name"), UNKNOWN)
        return self._module if value is self._self and typed == "ClassType" else UNKNOWN

    def readers(self, value: Any) -> Iterator[tuple[Any, int]]:
        """The nodes that use a tensor's data, each with the position at which it does."""
        for use in value.uses():
            node, kind = use.user, use.user.kind()
            if node not in self._reached:
                continue
            if kind in _CARRIERS:
                yield from self.readers(node.outputsAt(min(use.offset, node.outputsSize() - 1)))
            elif kind == "prim::Return" and node.owningBlock() in self._taken:
                yield from self.readers(node.owningBlock().owningNode().outputsAt(use.offset))
            elif kind not in _NO_DATA:
                yield node, use.offset

    def _walk(self, block: Any, once: bool) -> None:
        end = block.return_node() if hasattr(block, "return_node") else block.returnNode()
        for node in [*block.nodes(), end]:
            self._reached.add(node)
            blocks = list(node.blocks())
            if node.kind() in _WRAPPERS:
                self._walk(node.g("Subgraph"), once)
            elif (side := self._side(node)) is not None:
                self._taken.add(blocks[side])
                self._walk(blocks[side], once)
            elif blocks:
                for inner in blocks:
                    self._walk(inner, once=False)
            elif any(output.type().kind() == "TensorType" for output in node.outputs()):
                self.nodes[node] = once

    def _side(self, node: Any) -> int | None:
        if node.kind() != "prim::If":
            return None
        holds = node.input().node().kind() in _GUARDS or self.value(node.input())
        return int(not holds) if isinstance(holds, bool) else None


def group_nodes(node: Any) -> list[Any]:
    return [inner for inner in node.g("Subgraph").nodes() if inner.kind().startswith("aten::")]


def group_ops(node: Any) -> list[str]:
    return [inner.kind().removeprefix("aten::") for inner in group_nodes(node)]
