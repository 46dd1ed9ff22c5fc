"""Follows the path that a call takes through a TorchScript graph."""

from collections.abc import Iterator
from typing import Any

FUSERS = {"prim::TensorExprGroup": "NNC", "prim::oneDNNFusionGroup": "oneDNN"}

_WRAPPERS = ("prim::DifferentiableGraph", "prim::TensorExprDynamicGroup")
_CHECKS = ("prim::TypeCheck", "prim::RequiresGradCheck")
_GUARDS = (*_CHECKS, "prim::TensorExprDynamicGuard", "prim::oneDNNFusionGuard")
CASTS = ("aten::_autocast_to_reduced_precision", "aten::_autocast_to_full_precision")
_PASS_THROUGH = (
    *_CHECKS,
    *CASTS,
    "aten::to_dense",
    "aten::to_mkldnn",
    "prim::BroadcastMKLDNNTensors",
)
_METADATA_OPS = (*_GUARDS, "aten::size", "aten::dim", "prim::dtype", "prim::device")
UNKNOWN = object()


class GraphPath:
    """The nodes that a call can reach, in order.

    A branch is followed if its condition is a fuser's guard, which passes for a warmed call, or an
    attribute of the module. For any other branch, both sides count as reachable.
    """

    def __init__(self, graph: Any, module: Any) -> None:
        self._self_value, self._module = next(graph.inputs(), None), module
        self._taken_blocks: set[Any] = set()
        self._reached_nodes: set[Any] = set()
        # These nodes make tensors. Each maps to whether it runs exactly once in a call.
        self.nodes: dict[Any, bool] = {}
        self.in_loops: set[Any] = set()
        self._walk(graph, once=True)

    def constant_value(self, value: Any) -> Any:
        """Returns the value of a constant or of a module's attribute, or else UNKNOWN."""
        node, typed = value.node(), value.type().kind()
        if typed == "NoneType":
            return None
        if node.kind() == "prim::Constant":
            return value.toIValue()
        if node.kind() == "prim::GetAttr":
            return getattr(self.constant_value(node.input()), node.s("name"), UNKNOWN)
        return self._module if value is self._self_value and typed == "ClassType" else UNKNOWN

    def users(self, value: Any) -> Iterator[tuple[Any, int]]:
        """Yields each node that reads a tensor's data, with the position of that argument."""
        for use in value.uses():
            node, kind = use.user, use.user.kind()
            if node not in self._reached_nodes:
                continue
            if kind in _PASS_THROUGH:
                yield from self.users(node.outputsAt(min(use.offset, node.outputsSize() - 1)))
            elif kind == "prim::Return" and node.owningBlock() in self._taken_blocks:
                yield from self.users(node.owningBlock().owningNode().outputsAt(use.offset))
            elif kind not in _METADATA_OPS:
                yield node, use.offset

    def _walk(self, block: Any, once: bool) -> None:
        end = block.return_node() if hasattr(block, "return_node") else block.returnNode()
        for node in [*block.nodes(), end]:
            self._reached_nodes.add(node)
            blocks = list(node.blocks())
            if node.kind() in _WRAPPERS:
                self._walk(node.g("Subgraph"), once)
            elif (branch := self._taken_branch(node)) is not None:
                self._taken_blocks.add(blocks[branch])
                self._walk(blocks[branch], once)
            elif blocks:
                before = len(self.nodes)
                for inner in blocks:
                    self._walk(inner, once=False)
                if node.kind() == "prim::Loop":
                    self.in_loops.update([*self.nodes][before:])
            elif any(output.type().kind() == "TensorType" for output in node.outputs()):
                self.nodes[node] = once

    def _taken_branch(self, node: Any) -> int | None:
        if node.kind() != "prim::If":
            return None
        condition = node.input().node().kind() in _GUARDS or self.constant_value(node.input())
        if not isinstance(condition, bool):
            return None
        return 0 if condition else 1


def group_nodes(node: Any) -> list[Any]:
    """Returns the ATen nodes inside a fused group."""
    return [inner for inner in node.g("Subgraph").nodes() if inner.kind().startswith("aten::")]


def group_ops(node: Any) -> list[str]:
    """Returns the names of the ops inside a fused group, such as "add"."""
    return [inner.kind().removeprefix("aten::") for inner in group_nodes(node)]
