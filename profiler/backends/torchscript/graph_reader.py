"""Reads the graph that TorchScript executed: its fused groups, and the module of each node."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import torch

from profiler.backends.torchscript.graph_path import FUSERS, GraphPath, group_nodes, group_ops
from profiler.backends.torchscript.unfused_chains import CONVOLUTIONS, find_unfused_chains
from profiler.explain.attribution.executed_graph import ExecutedGraph, Node
from profiler.explain.attribution.owners import hierarchy_module
from profiler.explain.fusion.fused import Fused
from profiler.torch_compat import last_jit_graph
from profiler.workload.building import autocast_context
from profiler.workload.keywords import with_inputs
from profiler.workload.scenario import Workload

_FOLDABLE_OPS = ("batch_norm", "dropout", "feature_dropout")
_FUSED_LIBRARY_OP = re.compile(r"aten::(cudnn|miopen)_convolution_(\w*relu)")
# NNC cuts a longer kernel name to its first characters, and appends a hash.
_MAX_NNC_NAME, _NNC_NAME_PREFIX = 40, 19


@dataclass(frozen=True)
class Freezing:
    """What is known before `optimize_for_inference`, whose new nodes have no module."""

    unfrozen: Any
    conv_modules: dict[int, str]  # The key is the address of the convolution's weight.
    # These are the linear layers with constant weights, in order. Each becomes a matmul and an add.
    linear_modules: list[str]

    @classmethod
    def record(cls, unfrozen: Any, frozen: Any) -> Self:
        """Notes the module of each convolution and linear layer in a frozen module."""
        convs = {
            weight.data_ptr(): node.getModuleHierarchy()
            for node in frozen.graph.nodes()
            if "conv" in node.kind() and torch.is_tensor(weight := node.inputsAt(1).toIValue())
        }
        linears = [
            node.getModuleHierarchy()
            for node in frozen.graph.findAllNodes("aten::linear")
            if node.inputsAt(1).node().kind() == "prim::Constant"
        ]
        return cls(unfrozen, convs, linears)


def read_executed_graph(
    module: Any, workload: Workload, device: torch.device, freezing: Freezing | None = None
) -> ExecutedGraph:
    """Describes the optimised graph of a module that has just been called."""
    if workload.pass_:  # The last graph to run was the backward one, so run the forward again.
        with autocast_context(workload):
            with_inputs(module, workload.inputs)()
    graph = last_jit_graph()
    path = GraphPath(graph, module)
    groups = {node: group for node in path.nodes if (group := _fused_group(node))}
    executed = ExecutedGraph(str(graph), list(groups.values()))
    executed.straight_line = all(
        runs_once
        for node, runs_once in path.nodes.items()
        if node in groups or node.kind() in CONVOLUTIONS
    )
    nodes: dict[Any, Node] = {}
    outside_branches = {n.kind() for n, once in path.nodes.items() if once or n in path.in_loops}
    for node, runs_once in path.nodes.items():
        # In a straight-line graph, a node in a branch is assumed not to run, unless branches alone
        # have its op, as with attention's fast path. If either guess is wrong, the graph's count
        # differs from the trace's, and that op stays unattributed.
        if runs_once or not executed.straight_line or node.kind() not in outside_branches:
            event = "fused_" if node.kind() in FUSERS else node.kind()
            nodes[node] = Node(event, executed.node_counts[event])
            executed.node_counts[event] += 1
    hierarchies = _module_hierarchies(path, freezing)
    executed.modules = {nodes[n]: hierarchy_module(hierarchies[n]) for n in nodes if hierarchies[n]}
    executed.chains = find_unfused_chains(path, nodes, device, frozen=freezing is not None)
    if freezing:
        removed = _op_counts(freezing.unfrozen) - _op_counts(module)
        executed.folded = {op: removed[op] for op in _FOLDABLE_OPS if removed[op]}
    return executed


def _fused_group(node: Any) -> tuple[Fused, str] | None:
    """Returns what a node fuses, with a pattern for its generated kernel's name if it has one."""
    if match := _FUSED_LIBRARY_OP.fullmatch(node.kind()):
        library = "cuDNN" if match[1] == "cudnn" else "MIOpen"
        return Fused(f"conv+{match[2].replace('_', '+')}", library), ""
    if node.kind() not in FUSERS:
        return None
    ops = group_ops(node)
    name = "_".join(["fused", *ops])
    if len(name) > _MAX_NNC_NAME:
        pattern = rf"^{name[:_NNC_NAME_PREFIX]}\w*_\d{{6,}}"
    else:
        pattern = rf"^{name}(_\d{{1,5}})?$"
    return Fused("+".join(ops), FUSERS[node.kind()]), pattern


def _module_hierarchies(path: GraphPath, freezing: Freezing | None) -> dict[Any, str]:
    """Returns each node's module. A fused group takes that of its first op that has one."""
    modules = {node: node.getModuleHierarchy() for node in path.nodes}
    matmuls = [node for node in modules if node.kind() == "aten::matmul" and not modules[node]]
    if freezing and len(matmuls) == len(freezing.linear_modules):
        for matmul, module in zip(matmuls, freezing.linear_modules, strict=True):
            adds = [node for node, _ in path.users(matmul.output()) if node.kind() == "aten::add"]
            modules |= {node: module for node in [matmul, *adds] if not modules.get(node)}
    for node in modules:
        if node.kind() in FUSERS:
            inner_modules = (inner.getModuleHierarchy() for inner in group_nodes(node))
            modules[node] = next(filter(None, inner_modules), "")
        elif freezing and _FUSED_LIBRARY_OP.fullmatch(node.kind()) and not modules[node]:
            weight = path.constant_value(node.inputsAt(1))
            if isinstance(weight, torch.Tensor):
                modules[node] = freezing.conv_modules.get(weight.data_ptr(), "")
    return modules


def _op_counts(module: Any) -> Counter[str]:
    graph = module.inlined_graph
    kinds = [node.kind() for node in GraphPath(graph, module).nodes]
    return Counter(kind.partition("::")[2].rstrip("_") for kind in kinds)
