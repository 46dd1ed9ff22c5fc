"""Describes the graph that a compiler executed, in terms that can be matched with a trace."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler.explain.fusion.fused import Fused
from profiler.trace.events import Op, Trace, in_backward

REASONS = {
    "eager": "eager mode runs each op alone",
    "not_frozen": "nothing joins a convolution until it is frozen and optimised for inference",
    "in_place": "NNC takes no in-place op, and freezing none that is a statement of its own",
    "second_consumer": "another op also reads a result inside the chain",
    "layout": "cuDNN's fused op is used only with contiguous weights",
    "dtype": "freezing does not fuse this dtype, or under autocast",
    "no_fuser": "this build of torch has no LLVM, which NNC needs on a CPU",
    "onednn": "freezing gives oneDNN the convolution alone",
    "activation": "cuDNN's fused op has only relu",
    "convolution": "cuDNN's fused op is for plain 2-d and 3-d convolutions",
    "operand_order": "cuDNN's fused op is used only for conv(x) + z, with the convolution first",
    "inductor": "Inductor leaves the convolution to the library, and fuses what follows",
    "unknown": "the graph shows no reason",
}


Module = tuple[str, str | None]  # A module is identified by its path and its class.


class Node(NamedTuple):
    """Identifies a graph node by the name and the order of its events in a trace."""

    event: str  # The op's name in a trace, or the prefix of a generated kernel's name.
    ordinal: int  # Its position among the graph's nodes with that name.


@dataclass(frozen=True)
class GraphChain:
    """A convolution and the ops up to its activation, which did not become one kernel."""

    ops: str
    reasons: tuple[str, ...]
    module: str
    conv: Node
    tail: list[Node]


@dataclass
class ExecutedGraph:
    """What a backend knows about the graph that it ran."""

    text: str = ""
    # Each fused group comes with a pattern that matches the names of its events in a trace.
    groups: list[tuple[Fused, str]] = field(default_factory=list)
    chains: list[GraphChain] | None = None  # This is None if only the trace can show them.
    node_counts: Counter[str] = field(default_factory=Counter)  # The key is the event name.
    modules: dict[Node, Module] = field(default_factory=dict)
    folded: dict[str, int] = field(default_factory=dict)
    straight_line: bool = True  # No convolution or fused group is inside a loop or a branch.

    def ops_of(self, node: Node, named: dict[str, list[Op]], repeats: int) -> list[Op] | None:
        """Returns a node's calls in the trace, if the graph and the trace have equally many."""
        ops, total = named.get(node.event, []), self.node_counts[node.event]
        return (
            ops[node.ordinal :: total]
            if self.straight_line and len(ops) == total * repeats
            else None
        )


def called_ops(trace: Trace) -> list[Op]:
    """Returns the forward ops that the program called itself, without the ops inside them."""

    def is_work(op: Op) -> bool:
        return op.name.startswith("aten::") or "fused_" in op.name

    return [
        op
        for op in filter(is_work, trace.ops)
        if not (any(map(is_work, op.parent.lineage() if op.parent else ())) or in_backward(op))
    ]


def by_event(ops: list[Op]) -> dict[str, list[Op]]:
    """Groups ops by the name that `Node.event` gives them."""
    named = defaultdict(list)
    for op in ops:
        named["fused_" if op.name.startswith("fused_") else op.name].append(op)
    return named
