"""What a JIT's executed graph says, in terms that can be held against a trace."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler.explain.fusion import Fused

REASONS = {
    "eager": "eager mode runs each op alone",
    "not_frozen": "the weights are not frozen, so nothing joins the convolution",
    "in_place": "NNC does not take in-place ops",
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
    folded: dict[str, int] = field(default_factory=dict)
    straight: bool = True  # no loop or branch holds any of them, so each runs once a call
