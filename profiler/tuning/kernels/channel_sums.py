"""Sums of a layer's outputs and of their squares, from which a norm takes its statistics.

Each program stores both sums for each channel of its own outputs, which all lie in one image. It
adds distances from a nearby value in float32, and only then moves to float64, so a large mean costs
no accuracy. The outputs count as they were rounded, since those are what the norm will read.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from profiler.tuning.kernels.language import tl, triton


@triton.jit()
def around_zero(
    pivot: tl.tensor, count: tl.tensor, distances: tl.tensor, squares: tl.tensor
) -> tl.tuple:
    """Turns the sums of `count` distances from a pivot, and of their squares, into plain sums."""
    pivot, distances = pivot.to(tl.float64), distances.to(tl.float64)
    total = distances + count.to(tl.float64) * pivot
    return total, squares.to(tl.float64) + pivot * (distances + total)


@triton.jit()
def sums_of_blocks(blocks: tl.tuple, has_pixel: tl.tuple) -> tl.tuple:
    """Returns both sums for each column of some blocks, over the rows that have a pixel."""
    counts, totals = tl.zeros(has_pixel[0].shape, tl.int32), tl.zeros_like(blocks[0])
    for i in tl.static_range(len(blocks)):
        counts += has_pixel[i].to(tl.int32)
        totals += tl.where(has_pixel[i][:, None], blocks[i], 0.0)
    count, squares = tl.sum(counts), tl.zeros_like(totals)
    mean = tl.sum(totals, 0) / tl.maximum(count, 1)
    for i in tl.static_range(len(blocks)):
        distances = tl.where(has_pixel[i][:, None], blocks[i] - mean[None, :], 0.0)
        squares += distances * distances
    return around_zero(mean, count, tl.zeros_like(mean), tl.sum(squares, 0))


def empty_sums(y: Tensor, parts: int) -> Tensor:
    """Allocates the sums for this many parts of an output. Each image has equally many parts."""
    return y.new_empty(parts, 2, y.size(1), dtype=torch.float64)


def example_sums(device: torch.device) -> Tensor:
    """Returns a tensor to compile with. Triton's `warmup` takes a bare dtype only by position."""
    return empty_sums(torch.empty(1, 1, device=device), 1)


def moments_of_sums(sums: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the mean and the variance of each channel of each image, stacked."""
    means, squares = (sums.view(shape[0], -1, 2, shape[1]).sum(1) / prod(shape[2:])).unbind(1)
    moments = torch.stack([means, squares - means * means])
    return moments.view(*moments.shape, *[1] * (len(shape) - 2))
