"""Captures a workload's graph, and refuses workloads that one graph cannot stand in for."""

import torch
from torch.fx import Node

from profiler.tuning.runtime.capture import Captured, capture, tensors_of
from profiler.tuning.runtime.matching import op_name
from profiler.workload.building import autocast_context
from profiler.workload.data_dependence import DataDependenceDetector
from profiler.workload.scenario import Workload

_DEPENDS_ON_DATA = "what it does depends on the values in a tensor"


def safe_capture(workload: Workload) -> Captured:
    """Raises ValueError, with the reason, if the graph would be right for this input alone."""
    if not tensors_of(tuple(workload.inputs)):
        raise ValueError("it takes no tensor")
    with autocast_context(workload):
        with DataDependenceDetector() as detector:
            workload.fn(*workload.inputs)
        if where := detector.value_read_at or detector.dynamic_shape_at:
            raise ValueError(f"{_DEPENDS_ON_DATA} ({where})")
        try:
            captured = capture(workload.fn, workload.inputs)
        except RuntimeError as error:
            if "value out of a tracing tensor" in str(error):
                raise ValueError(_DEPENDS_ON_DATA) from None
            if "TorchScript interpreter" in str(error):  # It drops Python's own message.
                raise ValueError(
                    f"its TorchScript cannot be captured; perhaps {_DEPENDS_ON_DATA}"
                ) from None
            raise
    if not captured.output_strides:
        raise ValueError("it returns no tensor")
    for node in captured.graph.graph.nodes:
        if _sized_by_data(node):
            raise ValueError(f"{_DEPENDS_ON_DATA} ({op_name(node)})")
        if "batch_norm" in op_name(node) and node.args[3] is not None and node.args[5] is True:
            raise ValueError("a batch norm is in training mode; call eval() on it")
    return captured


def _sized_by_data(node: Node) -> bool:
    if op_name(node) == "index":  # Indexing has a dynamic shape only if an index is a mask.
        masks = [each.meta["val"].dtype for each in node.all_input_nodes[1:]]
        return torch.bool in masks or torch.uint8 in masks
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
