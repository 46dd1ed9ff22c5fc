"""The generated kernels for a weight's gradient are exact for a layer that is not transposed.

The sliding and the diagonal one take only depthwise layers that are not dilated.
"""

from collections.abc import Iterator
from math import prod

from profiler.tuning.kernels.diagonal_gradient import as_diagonal_gradient
from profiler.tuning.kernels.general_gradient import as_general_gradient
from profiler.tuning.kernels.launch import MAX_FEW_OUTPUTS, gets_tensor_cores
from profiler.tuning.kernels.sliding_gradient import as_sliding_gradient
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Pass, Priority, layer_rewrite

_MAX_SUMMED_TAPS, _MIN_DIAGONAL_TAPS = 49, 25
_MAX_GRADIENT_LOADS = 56  # A kernel with more compiles slowly.


def _sliding_gradient_candidates(layer: Layer) -> Iterator[Candidate]:
    kernel = layer.weight.shape[2:]
    if not layer.is_depthwise or len(kernel) > 2 or prod(kernel) > _MAX_SUMMED_TAPS:
        return
    rows, lanes = 1, (4, 2)
    if len(kernel) == 2:
        loads = {n: ((n - 1) * layer.stride[0] + kernel[0]) * kernel[1] + n for n in (1, 4, 7)}
        fitting = [n for n in loads if loads[n] <= _MAX_GRADIENT_LOADS]
        rows, lanes = min(max(fitting, default=1), layer.output_shape[2]), (2, 1)
    yield Candidate(((sliding_gradient_kernel, rows, lanes[0]),), Priority.NEARLY_CERTAIN)
    yield Candidate(((sliding_gradient_kernel, rows, lanes[1]),))


@layer_rewrite(
    candidates=_sliding_gradient_candidates, generated=True, computes=Pass.WEIGHT_GRADIENT
)
def sliding_gradient_kernel(layer: Layer, rows: int, lanes: int) -> Layer:
    """Sums each tap's products in registers, over strips of `rows` outputs."""
    return as_sliding_gradient(layer, rows, lanes)


def _diagonal_gradient_candidates(layer: Layer) -> Iterator[Candidate]:
    is_large = prod(layer.weight.shape[2:]) >= _MIN_DIAGONAL_TAPS
    if layer.is_depthwise and is_large and gets_tensor_cores(layer):
        yield Candidate(((diagonal_gradient_kernel, 256, 32),), Priority.NEARLY_CERTAIN)
        yield Candidate(((diagonal_gradient_kernel, 128, 64),))


@layer_rewrite(
    candidates=_diagonal_gradient_candidates, generated=True, computes=Pass.WEIGHT_GRADIENT
)
def diagonal_gradient_kernel(layer: Layer, columns: int, tiles: int) -> Layer:
    """Multiplies every pair of columns on the tensor cores, and sums the diagonals."""
    return as_diagonal_gradient(layer, columns, tiles)


def _general_gradient_candidates(layer: Layer) -> Iterator[Candidate]:
    """cuDNN slices a grouped layer, and leaves the tensor cores partly idle on few outputs."""
    is_slow = layer.groups > 1 or layer.output_shape[1] <= MAX_FEW_OUTPUTS
    if is_slow and gets_tensor_cores(layer) and not layer.is_depthwise:
        window = prod(layer.weight.shape[1:])
        for block in (256, 128) if window > 128 else (128 if window > 64 else 64,):
            yield Candidate(((general_gradient_kernel, block),), Priority.USUAL)


@layer_rewrite(
    candidates=_general_gradient_candidates, generated=True, computes=Pass.WEIGHT_GRADIENT
)
def general_gradient_kernel(layer: Layer, window_block: int) -> Layer:
    """Multiplies the pixels' windows by their gradients, `window_block` elements at a time."""
    return as_general_gradient(layer, window_block)
