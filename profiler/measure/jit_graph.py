"""Reads the graph that TorchScript executed, or the code that Inductor generated."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from profiler.explain.executed import Executed, Node
from profiler.explain.fusion import Fused, generated_group
from profiler.measure.jit_chains import CONVOLUTIONS, GROUPS, find_chains, group_ops, is_guard
from profiler.workload.building import autocasting
from profiler.workload.scenario import Workload
from profiler.workload.variants import Prepared

_FOLDABLE = ("batch_norm", "dropout", "feature_dropout")
_LIBRARY_OP = re.compile(r"aten::(cudnn|miopen)_convolution_(\w*relu)")
_KERNEL_CALL = re.compile(r"^\s+(\w+_fused_\w+)(?:\.run)?\(", re.M)
_LONGEST_NNC_NAME, _NNC_NAME_KEPT = 40, 19  # a longer name ends in a hash


def read_executed(prepared: Prepared, workload: Workload, device: torch.device) -> Executed | None:
    """None for a variant with no JIT."""
    if prepared.generated_code:
        return _inductor(prepared.generated_code())
    if prepared.module is None:
        return None
    if workload.pass_:  # the last graph to run was the backward one
        with autocasting(workload):
            prepared.module(*workload.inputs)
    graph: Any = torch.jit.last_executed_optimized_graph()
    walked = dict(_walk(graph, straight=True))
    groups = {node: group for node in walked if (group := _group(node))}
    executed = Executed(str(graph), list(groups.values()))
    executed.straight = all(walked[n] for n in walked if n in groups or n.kind() in CONVOLUTIONS)
    nodes: dict[Any, Node] = {}
    # Any other branch is taken not to run, such as a batch norm's for training.
    for node in (node for node, straight in walked.items() if straight or not executed.straight):
        event = "fused_" if node.kind() in GROUPS else node.kind()
        nodes[node] = Node(event, executed.nodes[event])
        executed.nodes[event] += 1
    executed.chains = find_chains(nodes, device, frozen=prepared.unfrozen is not None)
    if prepared.unfrozen is not None:
        before, after = map(_op_counts, (prepared.unfrozen.inlined_graph, prepared.module.graph))
        executed.folded = {op: before[op] - after[op] for op in _FOLDABLE if before[op] > after[op]}
    return executed


def _walk(block: Any, straight: bool) -> Iterator[tuple[Any, bool]]:
    """The nodes that make tensors, in order. Of a guard, only the side that was optimised."""
    for node in block.nodes():
        blocks = list(node.blocks())
        if node.kind() in ("prim::DifferentiableGraph", "prim::TensorExprDynamicGroup"):
            yield from _walk(node.g("Subgraph"), straight)
        elif is_guard(node):
            yield from _walk(blocks[0], straight)
        elif blocks:
            for inner in blocks:
                yield from _walk(inner, straight=False)
        elif any(output.type().kind() == "TensorType" for output in node.outputs()):
            yield node, straight


def _group(node: Any) -> tuple[Fused, str] | None:
    if found := _LIBRARY_OP.fullmatch(node.kind()):
        library = "cuDNN" if found[1] == "cudnn" else "MIOpen"
        return Fused(f"conv+{found[2].replace('_', '+')}", library), ""
    if node.kind() not in GROUPS:
        return None
    ops = group_ops(node)
    name = "_".join(["fused", *ops])
    long = len(name) > _LONGEST_NNC_NAME
    pattern = rf"^{name[:_NNC_NAME_KEPT]}\w*_\d{{6,}}" if long else rf"^{name}(_\d{{1,5}})?$"
    return Fused("+".join(ops), GROUPS[node.kind()]), pattern


def _op_counts(graph: Any) -> Counter[str]:
    kinds = (node.kind() for node, _ in _walk(graph, straight=True))
    return Counter(kind.partition("::")[2].rstrip("_") for kind in kinds)


def _inductor(sources: list[str]) -> Executed:
    """Each source's `call` launches the kernels in order."""
    find_call = partial(re.search, r"(?ms)^( *)def call\(.*?(?=^(?:def|runner|if) |\Z)")
    text = "\n".join(found[0] for found in map(find_call, sources) if found)
    named = [(generated_group(name), name) for name in _KERNEL_CALL.findall(text)]
    return Executed(text, [(group, f"{name}$") for group, name in named if group])
