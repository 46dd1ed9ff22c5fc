"""The fusion report, which checks the executed graph's groups and chains against the trace."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf

import msgspec

from profiler.explain.attribution.executed_graph import (
    REASONS,
    ExecutedGraph,
    GraphChain,
    Node,
    by_event,
    called_ops,
)
from profiler.explain.evidence import Evidence
from profiler.explain.findings.finding import true_cost_us
from profiler.explain.fusion.groups import ACTIVATIONS, generated_group, library_groups
from profiler.explain.tables import per_call
from profiler.trace.events import Op, in_backward

_CONVOLUTION = re.compile(r"aten::(_?convolution|conv(_transpose)?[123]d)")
_BOOKKEEPING = re.compile(r"aten::(empty|as_strided|detach|view|size|dim|_?autocast).*")


class Group(msgspec.Struct):
    """How often a fused group appears in the graph and in the trace."""

    ops: str
    by: str
    in_graph: int | None  # This is None if the graph lacks the group, or has it in a loop.
    in_trace: int | float


class Reason(msgspec.Struct):
    """One obstacle to fusion."""

    code: str
    message: str


class Unfused(msgspec.Struct):
    """A chain from a convolution to its activation that did not become one kernel."""

    ops: str
    count: int | float | None
    reasons: list[Reason]
    modules: list[str]
    cost_us: float | None  # This leaves out the convolution's own kernels.


class FusionReport(msgspec.Struct):
    """What was fused, what was folded away, and what stayed apart."""

    groups: list[Group]
    folded: dict[str, int]
    unfused: list[Unfused]
    agrees: bool | None  # The graph's counts equal the trace's. None means that this is unknown.


def fusion_report(evidence: Evidence, graph: ExecutedGraph | None) -> FusionReport | None:
    """Returns the report, or None for a CUDA graph, whose trace has no ops."""
    if any(launch.replays_graph for launch in evidence.trace.launches) and not evidence.calls:
        return None
    times = _Times(evidence)
    groups = _groups(evidence, graph or ExecutedGraph())
    if graph and graph.chains is not None:
        unfused = _from_graph(graph, graph.chains, times)
    else:
        unfused = _from_trace(times, "inductor" if graph else "eager")
    for chain in unfused:  # The profiler can make a chain take longer than the whole call does.
        if chain.cost_us and chain.cost_us > (evidence.median_us or inf):
            chain.cost_us = true_cost_us(evidence, chain.cost_us, evidence.median_us)
    checked = [group for group in groups if group.by != "oneDNN"]
    trained = any(map(in_backward, evidence.trace.ops))  # The backward graph cannot be read.
    agrees = all(g.in_graph == g.in_trace or (trained and g.in_graph is None) for g in checked)
    comparable = graph and graph.text and graph.straight_line and not evidence.lost_launches
    return FusionReport(
        sorted(groups, key=lambda group: -group.in_trace),
        graph.folded if graph else {},
        sorted(unfused, key=lambda chain: -(chain.cost_us or 0)),
        agrees if comparable else None,
    )


def _groups(evidence: Evidence, graph: ExecutedGraph) -> list[Group]:
    trace = evidence.trace
    generated = Counter(item.name for item in (trace.events if trace.uses_device else trace.ops))
    traced = library_groups(evidence)
    for group, pattern in dict.fromkeys(graph.groups):
        for name in [name for name in generated if pattern and re.search(pattern, name)]:
            traced[group] += generated.pop(name)
    for name, count in generated.items():
        if found := generated_group(name):
            traced[found] += count
    planned = Counter(group for group, _ in graph.groups)
    return [
        Group(
            group.ops,
            group.by,
            planned.get(group) if graph.straight_line else None,
            per_call(traced[group], evidence.repeats),
        )
        for group in planned | traced
    ]


class _Times:
    """The forward ops as the program called them, each with all the time inside it."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, trace = evidence, evidence.trace
        self.whole: Counter[Op] = Counter()
        self.bias: Counter[Op] = Counter()
        for event in trace.events:
            for op in event.op.lineage() if event.op else ():
                self.whole[op] += event.duration
                if event.op and event.op.name in ("aten::add_", "aten::add"):
                    self.bias[op] += event.duration
        self.ops = called_ops(trace)
        self.named = by_event(self.ops)
        if not trace.uses_device:
            self.whole.update({op: op.end - op.start for op in self.ops})


def _from_graph(graph: ExecutedGraph, chains: list[GraphChain], times: _Times) -> list[Unfused]:
    alike = defaultdict(list)
    for chain in chains:
        alike[chain.ops, chain.reasons].append(chain)
    rows = []
    for (ops, reasons), group in alike.items():
        tail = _ops_of([node for chain in group for node in chain.tail], graph, times)
        convs = _ops_of([chain.conv for chain in group], graph, times)
        cost = None
        if tail is not None:
            cost = sum(times.whole[op] for op in tail) + sum(times.bias[op] for op in convs or ())
        ran = per_call(len(convs), times.evidence.repeats) if convs else None
        modules = list(dict.fromkeys(filter(None, (chain.module for chain in group))))
        micros = None if cost is None else times.evidence.micros(cost)
        rows.append(
            Unfused(ops, len(group) if graph.straight_line else ran, _why(reasons), modules, micros)
        )
    return rows


def _ops_of(nodes: list[Node], graph: ExecutedGraph, times: _Times) -> list[Op] | None:
    """Returns the nodes' calls. In a loop, that needs the nodes to be all those of their name."""
    if not graph.straight_line:
        counts = Counter(node.event for node in nodes)
        whole = all(
            times.named[event] and n == graph.node_counts[event] for event, n in counts.items()
        )
        return [op for event in counts for op in times.named[event]] if whole else None
    found = [graph.ops_of(node, times.named, times.evidence.repeats) for node in nodes]
    return [op for ops in found for op in ops or ()] if all(found) else None


def _from_trace(times: _Times, reason: str) -> list[Unfused]:
    """With no graph to follow, a chain is ops that ran one straight after another."""
    counts, costs = Counter[str](), Counter[str]()
    biased = {op for call in times.evidence.calls if call.conv.bias for op in call.op.lineage()}
    for conv, tail in _runs(times):
        names = ["conv+bias" if conv in biased else "conv", *map(_step_name, tail)]
        counts[ops := " → ".join(names)] += 1
        costs[ops] += times.bias[conv] + sum(times.whole[op] for op in tail)
    repeats, micros = times.evidence.repeats, times.evidence.micros
    return [
        Unfused(ops, per_call(count, repeats), _why((reason,)), [], micros(costs[ops]))
        for ops, count in counts.items()
    ]


def _runs(times: _Times) -> Iterator[tuple[Op, list[Op]]]:
    conv: Op | None = None
    tail: list[Op] = []
    for op in times.ops:
        if _BOOKKEEPING.fullmatch(op.name) or (
            times.evidence.trace.uses_device and not times.whole[op]
        ):
            continue
        names = [name.rstrip("_") for name in _step_name(op).partition(" ")[0].split("+")]
        if _CONVOLUTION.fullmatch(op.name):
            conv, tail = op, []
        elif conv and any(map(ACTIVATIONS.fullmatch, names)):
            yield conv, [*tail, op]
            conv = None
        elif names in (["add"], ["batch_norm"]):
            tail.append(op)
        else:
            conv = None


def _step_name(op: Op) -> str:
    if "fused_" not in op.name:
        return op.name.removeprefix("aten::")
    return str(generated_group(op.name, least=1) or op.name)


def _why(codes: tuple[str, ...]) -> list[Reason]:
    return [Reason(code, REASONS[code]) for code in codes]
