"""The mean and the variance of each channel of each image, from which a norm has its statistics."""

import torch
from torch import Tensor

from profiler.tuning.kernels.custom_ops import custom_op

# The sums are of the distances from the mean of one row in this many. That mean is within the root
# of this many standard deviations of the true one, so the variance loses at most five bits.
_SAMPLED_ROWS = 32


def channel_moments(x: Tensor) -> Tensor:
    """Returns the means and the variances, stacked."""
    return torch.stack(means_and_variances(x))


def means_and_variances(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both in float64. A large mean costs no accuracy."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    pivot = stored(by_channel(x[:, :, ::_SAMPLED_ROWS]))
    distances = x - pivot
    mean, square = by_channel(distances).double(), by_channel(distances * distances).double()
    return pivot + mean, square - mean * mean


def by_channel(values: Tensor) -> Tensor:
    """Returns the mean of each channel of each image."""
    return values.mean([*range(2, values.dim())], keepdim=True)


def stored(small: Tensor) -> Tensor:
    """Returns the same values through `as_strided`, which makes Inductor store them.

    Otherwise it would compute them again for each pixel, and then store a large tensor instead.
    """
    return (small := small.contiguous()).as_strided(small.shape, small.stride())


def _empty_moments(x: Tensor) -> Tensor:
    return x.new_empty(2, *x.shape[:2], *[1] * (x.dim() - 2), dtype=torch.float64)


# A graph for inference has this op until its layers are rewritten, since the kernel that makes the
# tensor may take its sums too.
CHANNEL_MOMENTS = custom_op(
    "channel_moments", "(Tensor x) -> Tensor", channel_moments, _empty_moments
)
