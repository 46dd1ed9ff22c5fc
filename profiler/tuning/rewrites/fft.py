"""An FFT computes any convolution that is not transposed, at a cost that no kernel's size changes.

It is not exact, so it is tried only under `--allow fft`. Its error follows the whole image and not
each window: zeros become noise, and one huge value spoils its channel. The transform is long enough
that nothing wraps around.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod

import torch
from torch import Tensor

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Candidate,
    Priority,
    layer_rewrite,
    require,
)

_MIN_FFT_TAPS, _HUGE_KERNEL_TAPS = 25, 150
_MAX_SPECTRUM = 1 << 27  # The kernel's spectrum may have this many elements.


def _multiply_spectra(sizes: list[int], layer: Layer, x: Tensor, residual: Tensor | None) -> Tensor:
    axes, kernel = list(range(-len(sizes), 0)), layer.weight
    padded = x.new_zeros(*x.shape[:2], *sizes, dtype=kernel.dtype.to_real())
    padded[tuple(map(slice, x.shape))] = x
    spectrum = torch.fft.rfftn(padded, dim=axes).unflatten(1, (layer.groups, -1))
    if spectrum.size(2) == 1:
        spectrum = spectrum * kernel.squeeze(2)
    else:
        spectrum = torch.einsum("ngi...,goi...->ngo...", spectrum, kernel)
    y: Tensor = torch.fft.irfftn(spectrum.flatten(1, 2), sizes, axes, norm="forward")
    steps = zip(layer.output_shape, (1, 1, *layer.stride), strict=True)
    y = y[tuple(slice(0, (size - 1) * stride + 1, stride) for size, stride in steps)].to(x.dtype)
    return layer.epilogue(layer.add_bias(y), residual)


def _spectrum_is_too_large(layer: Layer) -> bool:
    return prod(layer.weight.shape[:2]) * prod(layer.input_shape[2:]) > _MAX_SPECTRUM


def _fft_candidates(layer: Layer) -> Iterator[Candidate]:
    taps = prod(layer.weight.shape[2:])
    if taps >= _MIN_FFT_TAPS and max(layer.stride) == 1:
        huge = taps >= _HUGE_KERNEL_TAPS
        yield Candidate(((fft,),), Priority.NEARLY_CERTAIN if huge else Priority.PROMISING)


@layer_rewrite(
    candidates=_fft_candidates,
    unsafe_for=_spectrum_is_too_large,
    replaces_convolution=True,
    needs_allowing=True,
)
def fft(layer: Layer) -> Layer:
    """Multiplies the input's spectrum by the kernel's."""
    require(not layer.transposed, "a convolution that is not transposed")
    weight, sizes, tap_positions = layer.weight, [], [slice(None), slice(None)]
    axes = zip(
        layer.input_shape[2:], layer.kernel_spans, layer.padding, layer.dilation, strict=True
    )
    for size, span, padding, dilation in axes:
        min_size = max(size + padding, size + 2 * padding - span + 1, span)
        # An FFT is quickest for lengths whose only prime factors are 2, 3 and 5.
        sizes.append(next(n for n in count(min_size) if 30**32 % n == 0))
        tap_positions.append(slice(0, span, dilation))
    dtype, dims = torch.promote_types(weight.dtype, torch.float32), [*range(-len(sizes), 0)]
    kernel = weight.new_zeros(*weight.shape[:2], *sizes, dtype=dtype)
    kernel[tuple(tap_positions)] = weight
    kernel = torch.fft.rfftn(kernel.roll([-padding for padding in layer.padding], dims), dim=dims)
    kernel = (kernel.conj() / prod(sizes)).unflatten(0, (layer.groups, -1))
    return replace(layer, weight=kernel, compute=partial(_multiply_spectra, sizes))
