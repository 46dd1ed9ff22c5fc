"""Merging groups is exact for any layer. The weight gets zeros between the merged groups."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from profiler.tuning.kernels.launch import MIN_DOT_SIZE
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Candidate, Steps, layer_rewrite, require
from profiler.tuning.rewrites.layout import channels_last


def merging_steps(layer: Layer) -> Steps:
    """Returns the step that widens narrow groups to the size of the tensor cores' products."""
    channels = max(layer.input_shape[1], layer.output_shape[1]) // layer.groups
    counts = [n for n in range(2, MIN_DOT_SIZE // channels + 1) if layer.groups % n == 0]
    return ((merge_groups, counts[-1]),) if counts and layer.is_grouped else ()


def _candidates(layer: Layer) -> Iterator[Candidate]:
    if steps := merging_steps(layer):
        yield Candidate((*steps, (channels_last,)), fuse=True)


@layer_rewrite(candidates=_candidates, takes_any_size=True)
def merge_groups(layer: Layer, count: int) -> Layer:
    """Makes each `count` neighbouring groups one, with a block-diagonal weight."""
    require(count > 1 and layer.groups % count == 0, "groups that the count divides")
    blocks = layer.weight.unflatten(0, (layer.groups // count, count, -1)).unsqueeze(3)
    diagonal = torch.eye(count, dtype=torch.bool, device=blocks.device)
    weight = blocks.where(diagonal.view(count, 1, count, *[1] * (blocks.dim() - 4)), 0)
    return replace(layer, weight=weight.flatten(3, 4).flatten(0, 2), groups=layer.groups // count)
