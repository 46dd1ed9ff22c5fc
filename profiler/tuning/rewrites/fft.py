"""An FFT: exact, to float32's rounding, for any convolution that is not transposed.

Its cost does not grow with the kernel. The transform is long enough that nothing wraps around.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from math import prod

import torch
from torch import Tensor

from profiler.tuning.runtime.layer import Layer, require


def multiply_spectra(sizes: list[int], layer: Layer, x: Tensor, z: Tensor | None) -> Tensor:
    axes, kernel = list(range(-len(sizes), 0)), layer.weight
    padded = x.new_zeros(*x.shape[:2], *sizes, dtype=kernel.dtype.to_real())
    padded[tuple(map(slice, x.shape))] = x
    spectrum = torch.fft.rfftn(padded, dim=axes).unflatten(1, (layer.groups, -1))
    if spectrum.size(2) == 1:
        spectrum = spectrum * kernel.squeeze(2)
    else:
        spectrum = torch.einsum("ngi...,goi...->ngo...", spectrum, kernel)
    y: Tensor = torch.fft.irfftn(spectrum.flatten(1, 2), sizes, axes, norm="forward")
    steps = zip(layer.output, (1, 1, *layer.stride), strict=True)
    y = y[tuple(slice(0, (size - 1) * stride + 1, stride) for size, stride in steps)].to(x.dtype)
    if layer.bias is not None:
        y += layer.bias.view(-1, *[1] * len(sizes))
    return layer.finish(y, z)


def fft(layer: Layer) -> Layer:
    """Multiply the input's spectrum by the kernel's, which is computed once."""
    require(not layer.transposed, "a convolution that is not transposed")
    weight, sizes, places = layer.weight, [], [slice(None), slice(None)]
    axes = zip(layer.input[2:], weight.shape[2:], layer.padding, layer.dilation, strict=True)
    for size, taps, padding, dilation in axes:
        span = dilation * (taps - 1) + 1
        least = max(size + padding, size + 2 * padding - span + 1, span)
        sizes.append(next(n for n in count(least) if 30**32 % n == 0))  # primes 2, 3 and 5 alone
        places.append(slice(0, span, dilation))
    dtype, dims = torch.promote_types(weight.dtype, torch.float32), [*range(-len(sizes), 0)]
    kernel = weight.new_zeros(*weight.shape[:2], *sizes, dtype=dtype)
    kernel[tuple(places)] = weight
    kernel = torch.fft.rfftn(kernel.roll([-padding for padding in layer.padding], dims), dim=dims)
    kernel = (kernel.conj() / prod(sizes)).unflatten(0, (layer.groups, -1))
    return replace(layer, weight=kernel, compute=partial(multiply_spectra, sizes))
