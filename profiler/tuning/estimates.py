"""Estimates how long a step of the search will take, since no step can be interrupted.

These are rough, and they only decide what is started. No report shows them as measurements.
"""

from math import prod

from profiler.tuning.runtime.capture import Captured, op_name
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.torch_private import op_schema

# A library's slowest kernels do about this many products a second: on a GPU, and on a CPU.
_SLOW_RATES = {True: 1e12, False: 1e10}
_FLOAT64_RATES = {True: 3e11, False: 2e9}
_MAX_AUTOTUNE_KERNEL_S = 2
# With an empty cache, the recipe compiles in a fixed time plus a time for each op.
_COMPILE_S = {True: (8, 0.1), False: (25, 0.25)}


def products(layer: Layer) -> int:
    """Returns how many multiplications the convolution needs."""
    positions = layer.input_shape if layer.transposed else layer.output_shape
    return layer.input_shape[0] * prod(positions[2:]) * layer.weight.numel()


def direct_products(layer: Layer) -> int:
    """Returns how many a direct kernel does. For a transposed layer, most are of zeros."""
    return layer.input_shape[0] * prod(layer.output_shape[2:]) * layer.weight.numel()


def direct_kernel_risk_s(layer: Layer) -> float:
    """Returns the time that a call loses if the library falls back on a direct kernel."""
    if not layer.transposed:
        return 0
    return max(direct_products(layer) - products(layer), 0) / _SLOW_RATES[layer.weight.is_cuda]


def can_autotune(layer: Layer) -> bool:
    """Returns whether cudnn.benchmark, which runs the slowest kernels too, would end soon."""
    return direct_products(layer) / _SLOW_RATES[True] <= _MAX_AUTOTUNE_KERNEL_S


def float64_s(product_count: float, on_gpu: bool) -> float:
    """Returns the time of this many multiplications in float64."""
    return product_count / _FLOAT64_RATES[on_gpu]


def compile_s(captured: Captured) -> float:
    """Returns the time that the expert's recipe takes to compile."""
    fixed_s, per_op_s = _COMPILE_S[captured.call.device_type == "cuda"]
    schemas = [op_schema(node) for node in captured.graph.graph.nodes if op_name(node) != "empty"]
    # An op whose result has alias information is a view, which needs no kernel.
    ops = sum(not any(it.alias_info for it in schema.returns) for schema in schemas if schema)
    return fixed_s + per_op_s * ops


def step_compile_s(autograd_nodes: int, on_gpu: bool) -> float:
    """Returns the time that both passes of a training step take to compile."""
    fixed_s, per_op_s = _COMPILE_S[on_gpu]
    return fixed_s + per_op_s * autograd_nodes
