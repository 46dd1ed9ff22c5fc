"""Makes inputs of other sizes than the examples', along the dimensions in which those differ."""

import random
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import map_tensors, tree_leaves
from profiler.tuning.layer import restride
from profiler.workload.building import is_channels_last

Inputs = Sequence[Any]
Dimension = tuple[int, ...]  # This has its size in each example.

_MAX_DRAWS = 1000


class Sizes:
    """The dimensions that vary. Those with the same size in every example go together."""

    def __init__(self, examples: Sequence[Inputs]) -> None:
        self._examples = examples
        tensors = [[x for x in tree_leaves(tuple(it)) if isinstance(x, Tensor)] for it in examples]
        ranks = {tuple(x.dim() for x in each) for each in tensors}
        self._tensors: list[list[Dimension]] = []
        if len(ranks) == 1:
            shapes = ([x.shape for x in same] for same in zip(*tensors, strict=True))
            self._tensors = [[*zip(*each, strict=True)] for each in shapes]
        every = (it for tensor in self._tensors for it in tensor)
        self.varying = [*dict.fromkeys(it for it in every if min(it) < max(it))]
        totals = [sum(x.numel() for x in each) for each in tensors]
        self._largest = totals.index(max(totals))

    @property
    def count(self) -> int:
        """How many sizes lie between the examples'."""
        return prod(max(it) - min(it) + 1 for it in self.varying)

    @property
    def varying_dimensions(self) -> list[list[int]]:
        """For each tensor, the numbers of its dimensions that vary."""
        return [[at for at, it in enumerate(each) if it in self.varying] for each in self._tensors]

    def between(self, step: int) -> Iterator[Inputs]:
        """Yields inputs of distinct sizes in the range, the middle first and then at random.

        They lie a multiple of `step` above the smallest. None is an example's, or has a size of 1.
        """
        options = [range(min(it) + step * (min(it) == 1), max(it) + 1, step) for it in self.varying]
        seen, chance = {*zip(*self.varying, strict=True)}, random.Random(0)
        for draw in range(_MAX_DRAWS if all(options) else 0):
            sizes = tuple(chance.choice(it) if draw else it[len(it) // 2] for it in options)
            if sizes not in seen:
                seen.add(sizes)
                yield self.resized(dict(zip(self.varying, sizes, strict=True)))

    def largest(self) -> Inputs:
        """Returns inputs with the largest size of each dimension, which is never 1."""
        return self.resized({it: max(it) for it in self.varying})

    def resized(self, sizes: dict[Dimension, int]) -> Inputs:
        """Returns the largest example, cut or repeated to these sizes."""
        shapes = ([sizes.get(it, it[self._largest]) for it in each] for each in self._tensors)
        resized: Inputs = map_tensors(
            lambda x: with_shape(x, next(shapes)), tuple(self._examples[self._largest])
        )
        return resized


def with_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cuts or repeats a tensor. Its values stay in their range, and it keeps its layout."""
    y = x.detach().clone()
    for axis, size in enumerate(shape):
        if size != x.size(axis):
            y = y.index_select(axis, torch.arange(size, device=x.device) % x.size(axis))
    if y.shape != x.shape and is_channels_last(x):
        y = restride(y, y.movedim(1, -1).contiguous().movedim(-1, 1).stride())
    return y.requires_grad_(x.requires_grad)
