"""These rewrites make a layer compute one of its own gradients, for training.

Any other differentiable rewrite gives both gradients through autograd. A generated kernel does not,
so it needs these.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from profiler.tuning.kernels.diagonal_gradient import as_diagonal_gradient
from profiler.tuning.kernels.launch import gets_tensor_cores
from profiler.tuning.kernels.sliding_gradient import as_sliding_gradient
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.rewrite import Candidate, Pass, Priority, layer_rewrite, require

_MAX_SUMMED_TAPS, _MIN_DIAGONAL_TAPS = 49, 25
_MAX_GRADIENT_LOADS = 56  # A kernel with more compiles slowly.


@layer_rewrite(computes=Pass.INPUT_GRADIENT)
def adjoint(layer: Layer) -> Layer:
    """Returns the layer that takes the output's gradient to the input's, with the same weight."""
    shapes = {"input_shape": layer.output_shape, "output_shape": layer.input_shape}
    swapped = replace(layer, bias=None, **shapes)  # type: ignore[arg-type]
    if layer.transposed:
        extras = zip(layer.output_padding, layer.stride, strict=True)
        require(all(extra < step for extra, step in extras), "less output padding than stride")
        return replace(swapped, transposed=False, output_padding=[0] * len(layer.stride))
    axes = zip(
        layer.input_shape[2:], layer.padding, _kernel_spans(layer), layer.stride, strict=True
    )
    unread = [(size + 2 * pad - span) % step for size, pad, span, step in axes]
    return replace(swapped, transposed=True, output_padding=unread)


@layer_rewrite(computes=Pass.INPUT_GRADIENT)
def flip_weight(layer: Layer) -> Layer:
    """Turns a transposed layer with no stride into an ordinary one, which more kernels take."""
    require(layer.transposed and max(layer.stride) == 1, "a transposed layer with no stride")
    padding = [
        span - 1 - pad for span, pad in zip(_kernel_spans(layer), layer.padding, strict=True)
    ]
    require(min(padding) >= 0 and not any(layer.output_padding), "padding within the kernel")
    weight = layer.weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
    flipped = weight.flip([*range(2, weight.dim())])
    return replace(layer, weight=flipped, padding=padding, transposed=False)


def _kernel_spans(layer: Layer) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(layer.weight.shape[2:], layer.dilation, strict=True)]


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
