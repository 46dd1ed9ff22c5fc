"""Reads the graph that TorchScript executed, or the code that Inductor generated."""

import re
from collections import Counter
from functools import partial
from typing import Any

import torch

from profiler.explain.attribution.executed_graph import Executed, Node
from profiler.explain.attribution.modules import hierarchy_module
from profiler.explain.fusion.groups import Fused, generated_group
from profiler.measure.jit_chains import CONVOLUTIONS, find_chains
from profiler.measure.jit_path import GROUPS, GraphPath, group_nodes, group_ops
from profiler.workload.building import autocasting
from profiler.workload.scenario import Workload
from profiler.workload.variants import Origins, Prepared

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
    path = GraphPath(graph, prepared.module)
    walked = path.nodes
    groups = {node: group for node in walked if (group := _group(node))}
    executed = Executed(str(graph), list(groups.values()))
    executed.straight = all(walked[n] for n in walked if n in groups or n.kind() in CONVOLUTIONS)
    nodes: dict[Any, Node] = {}
    # Any other branch is taken not to run. If it does, its ops will not match the trace's.
    for node in (node for node, straight in walked.items() if straight or not executed.straight):
        event = "fused_" if node.kind() in GROUPS else node.kind()
        nodes[node] = Node(event, executed.nodes[event])
        executed.nodes[event] += 1
    places = _hierarchies(path, prepared.origins)
    executed.modules = {nodes[n]: hierarchy_module(places[n]) for n in nodes if places[n]}
    executed.chains = find_chains(path, nodes, device, frozen=prepared.unfrozen is not None)
    if prepared.unfrozen is not None:
        before, after = map(_op_counts, (prepared.unfrozen, prepared.module))
        executed.folded = {op: before[op] - after[op] for op in _FOLDABLE if before[op] > after[op]}
    return executed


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


def _hierarchies(path: GraphPath, origins: Origins) -> dict[Any, str]:
    """A group goes with its first op that has a module, and cuDNN's op with its weight."""
    places = {node: node.getModuleHierarchy() for node in path.nodes}
    products = [node for node in places if node.kind() == "aten::matmul" and not places[node]]
    if len(products) == len(origins.linears):
        for product, place in zip(products, origins.linears, strict=True):
            adds = [
                node for node, _ in path.readers(product.output()) if node.kind() == "aten::add"
            ]
            places |= {node: place for node in [product, *adds] if not places.get(node)}
    for node in places:
        if node.kind() in GROUPS:
            places[node] = next(
                filter(None, (n.getModuleHierarchy() for n in group_nodes(node))), ""
            )
        elif _LIBRARY_OP.fullmatch(node.kind()) and not places[node]:
            weight = path.value(node.inputsAt(1))
            address = weight.data_ptr() if isinstance(weight, torch.Tensor) else 0
            places[node] = origins.convolutions.get(address, "")
    return places


def _op_counts(module: Any) -> Counter[str]:
    graph = module.inlined_graph
    kinds = [node.kind() for node in GraphPath(graph, module).nodes]
    return Counter(kind.partition("::")[2].rstrip("_") for kind in kinds)


def _inductor(sources: list[str]) -> Executed:
    """Each source's `call` launches the kernels in order."""
    find_call = partial(re.search, r"(?ms)^( *)def call\(.*?(?=^(?:def|runner|if) |\Z)")
    text = "\n".join(found[0] for found in map(find_call, sources) if found)
    named = [(generated_group(name), name) for name in _KERNEL_CALL.findall(text)]
    return Executed(text, [(group, f"{name}$") for group, name in named if group])
