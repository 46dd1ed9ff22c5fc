"""Counts a layer's arithmetic, which keeps a search from steps that would take minutes."""

from math import prod

from profiler.tuning.layer import Layer

# A library's slowest kernels, and those for float64, do about this many products a second.
_SLOW_RATES = {"cuda": 3e11, "cpu": 2e9}


def products(layer: Layer) -> int:
    """Returns how many multiplications the convolution needs."""
    positions = layer.input_shape if layer.transposed else layer.output_shape
    return layer.input_shape[0] * prod(positions[2:]) * layer.weight.numel()


def direct_products(layer: Layer) -> int:
    """Returns how many a direct kernel does. For a transposed layer, most are of zeros."""
    return layer.input_shape[0] * prod(layer.output_shape[2:]) * layer.weight.numel()


def slowest_seconds(layer: Layer, product_count: float) -> float:
    """Returns roughly the longest that this many products can take on the layer's device."""
    return product_count / _SLOW_RATES[layer.weight.device.type]
