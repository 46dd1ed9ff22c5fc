"""Takes the rewrites' work on the weights out of a graph, so that it can be done in few kernels.

That work is still part of every call, so no weight can go stale.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from profiler.torch_compat import CONVOLUTION_OPS, graph_being_traced, make_fx, op_schema
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Steps, apply_steps
from profiler.tuning.runtime.matching import LayerMatch, zeros_like
from profiler.tuning.runtime.nodes import has_fixed_sizes, writes_in_place
from profiler.tuning.runtime.origins import inherit_origin

_MAX_WEIGHT_OPS = 32  # A weight that takes more is computed in its place, so never twice.


class RewrittenLayer(NamedTuple):
    """A layer after its steps, and how to give it the weights of one call."""

    layer: Layer
    positions: range  # Its tensors' places among the prepared weights. It may have none there.
    # This takes those tensors, or else the original layer's.
    with_tensors: Callable[[Sequence[Tensor]], Layer]


class PreparedWeights:
    """`graph` takes the source's inputs at `input_positions`, and returns `count` tensors."""

    def __init__(self, source: GraphModule, chosen: Sequence[tuple[LayerMatch, Steps]]) -> None:
        self.matches = [match for match, _ in chosen]
        self._source, self._layers = source, dict[object, RewrittenLayer]()
        placeholders = source.graph.find_nodes(op="placeholder")
        ancestors = {match.output: _movable_ancestors(match.weights) for match in self.matches}
        used = set[Node]().union(*filter(None, ancestors.values()))
        self.input_positions = [at for at, node in enumerate(placeholders) if node in used]

        def prepare(*tensors: Tensor) -> list[Tensor]:
            values = {
                placeholders[at]: x for at, x in zip(self.input_positions, tensors, strict=True)
            }
            results: list[Tensor] = []
            for match, steps in chosen:
                if ancestors[match.output] and _key(match) not in self._layers:
                    given = [self._evaluate(node, values) for node in match.weights]
                    layer = apply_steps(match.layer.with_tensors(given), steps)
                    positions = range(len(results), len(results) + len(layer.tensors))
                    self._layers[_key(match)] = RewrittenLayer(layer, positions, layer.with_tensors)
                    results += layer.tensors
                    inherit_origin(graph_being_traced(), match.convolution)
            return results

        zeros = (zeros_like(placeholders[at].meta["val"]) for at in self.input_positions)
        self.graph = make_fx(prepare, "fake")(*zeros)
        self.count = sum(len(each.positions) for each in self._layers.values())
        for match, steps in chosen:
            if _key(match) not in self._layers:
                self._layers[_key(match)] = _rewritten_in_place(match.layer, steps)

    def of(self, match: LayerMatch) -> RewrittenLayer:
        """Returns a match's layer. Matches with the same weights share one."""
        return self._layers[_key(match)]

    def _evaluate(self, node: Any, values: dict[Node, Any]) -> Any:
        if node.op == "get_attr":
            return getattr(self._source, node.target)
        if node not in values:
            args, keywords = map_arg(
                (node.args, node.kwargs), lambda it: self._evaluate(it, values)
            )
            values[node] = node.target(*args, **keywords)
        return values[node]


def _key(match: LayerMatch) -> object:
    return match.layer.identity, *match.weights


def _rewritten_in_place(layer: Layer, steps: Steps) -> RewrittenLayer:
    def with_tensors(tensors: Sequence[Tensor]) -> Layer:
        return apply_steps(layer.with_tensors(tensors), steps)

    return RewrittenLayer(apply_steps(layer, steps), range(0), with_tensors)


def _movable_ancestors(weights: Sequence[Node]) -> set[Node] | None:
    """Returns these nodes and all that they come from, if those can be computed ahead."""
    found, pending = set[Node](), [*weights]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        pending += node.all_input_nodes
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_written = any(writes_in_place(user) and user.args[0] is node for user in node.users)
        is_opaque = (
            node.op == "call_function" and not op_schema(node) and node.target is not getitem
        )
        value = node.meta.get("val")
        varies = node.op == "placeholder" and not (
            torch.is_tensor(value) and has_fixed_sizes(value)
        )
        if is_random or is_written or is_opaque or varies or node.target in CONVOLUTION_OPS:
            return None
    return found if sum(node.op == "call_function" for node in found) <= _MAX_WEIGHT_OPS else None
