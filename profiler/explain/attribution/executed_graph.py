"""What a JIT's executed graph says, in terms that can be held against a trace."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler.explain.fusion.groups import Fused
from profiler.trace.events import Op, Trace

BACKWARD = "autograd::engine::evaluate_function"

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


Module = tuple[str, str | None]  # its path, and its class


class Node(NamedTuple):
    event: str  # its op's name in a trace; for a generated kernel, how that begins
    ordinal: int  # among the graph's nodes with that name


@dataclass(frozen=True)
class GraphChain:
    """A convolution and the ops up to its activation, which did not become one kernel."""

    ops: str
    reasons: tuple[str, ...]
    module: str
    conv: Node
    tail: list[Node]


@dataclass
class Executed:
    text: str = ""
    groups: list[tuple[Fused, str]] = field(default_factory=list)  # with a pattern for its events
    chains: list[GraphChain] | None = None  # None where only the trace can tell
    nodes: Counter[str] = field(default_factory=Counter)  # how many have each event name
    modules: dict[Node, Module] = field(default_factory=dict)
    folded: dict[str, int] = field(default_factory=dict)
    straight: bool = True  # no loop or branch holds any of them, so each runs once a call

    def ops_of(self, node: Node, named: dict[str, list[Op]], repeats: int) -> list[Op] | None:
        """Its calls in a trace, by order, if the graph and the trace have equally many."""
        ops, total = named.get(node.event, []), self.nodes[node.event]
        return ops[node.ordinal :: total] if self.straight and len(ops) == total * repeats else None


def called_ops(trace: Trace) -> list[Op]:
    """The forward ops as the program called them, without those inside them."""

    def is_work(op: Op) -> bool:
        return op.name.startswith("aten::") or "fused_" in op.name

    return [
        op
        for op in filter(is_work, trace.ops)
        if not (any(map(is_work, op.parent.lineage() if op.parent else ())) or in_backward(op))
    ]


def by_event(ops: list[Op]) -> dict[str, list[Op]]:
    named = defaultdict(list)
    for op in ops:
        named["fused_" if op.name.startswith("fused_") else op.name].append(op)
    return named


def in_backward(op: Op | None) -> bool:
    return op is not None and any(outer.name.startswith(BACKWARD) for outer in op.lineage())
