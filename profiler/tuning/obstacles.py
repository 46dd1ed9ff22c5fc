"""What a captured graph cannot stand in for, and what a CUDA graph cannot hold."""

import torch
from torch.fx import Node

from profiler.tuning.runtime.capture import Captured, capture, tensors_of
from profiler.tuning.runtime.matching import op_name
from profiler.workload.building import autocasting
from profiler.workload.scenario import Workload
from profiler.workload.scripting import DataWatch

_DEPENDS_ON_DATA = "what it does depends on the values in a tensor"


def checked_capture(workload: Workload) -> Captured:
    """Raises ValueError, with the reason, where the graph would hold for this one input alone."""
    if not tensors_of(tuple(workload.inputs)):
        raise ValueError("it takes no tensor")
    with autocasting(workload):
        with DataWatch() as watch:
            workload.fn(*workload.inputs)
        if where := watch.read or watch.sized:
            raise ValueError(f"{_DEPENDS_ON_DATA} ({where})")
        try:
            captured = capture(workload.fn, workload.inputs)
        except RuntimeError as error:
            if "value out of a tracing tensor" in str(error):
                raise ValueError(_DEPENDS_ON_DATA) from None
            if "TorchScript interpreter" in str(error):  # which drops Python's message
                raise ValueError(
                    f"its TorchScript cannot be captured; perhaps {_DEPENDS_ON_DATA}"
                ) from None
            raise
    if not captured.strides:
        raise ValueError("it returns no tensor")
    for node in captured.graph.graph.nodes:
        if _sized_by_data(node):
            raise ValueError(f"{_DEPENDS_ON_DATA} ({op_name(node)})")
        if "batch_norm" in op_name(node) and node.args[3] is not None and node.args[5] is True:
            raise ValueError("a batch norm is in training mode; call eval() on it")
    return captured


def on_one_card(captured: Captured) -> bool:
    values = [node.meta.get("val") for node in captured.graph.graph.nodes]
    devices = {tensor.device for tensor in tensors_of(values) if tensor.numel()}
    return len(devices) == 1 and devices.pop().type == "cuda"


def _sized_by_data(node: Node) -> bool:
    if op_name(node) == "index":  # only with a mask
        masks = [each.meta["val"].dtype for each in node.all_input_nodes[1:]]
        return torch.bool in masks or torch.uint8 in masks
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
