"""Folding a batch norm is exact in inference, where its statistics do not depend on the batch."""

from dataclasses import replace

import torch

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import (
    Steps,
    layer_rewrite,
    require,
)


def _fold_batch_norm_first(layer: Layer, allowed_dtype: str | None) -> Steps:
    return ((fold_batch_norm,),)


@layer_rewrite(prefix=_fold_batch_norm_first, takes_any_size=True)
def fold_batch_norm(layer: Layer) -> Layer:
    """Moves the batch norm's scale into the weight, and its shift into the bias."""
    require(layer.norm, "a batch norm")
    mean, variance, scale, shift, epsilon = layer.norm
    wide = torch.promote_types(layer.weight.dtype, torch.float32)
    factor = (variance.to(wide) + epsilon).rsqrt() * (1 if scale is None else scale)
    bias = ((0 if layer.bias is None else layer.bias) - mean.to(wide)) * factor
    bias = bias if shift is None else bias + shift
    # A transposed weight has its output channels second, within each group.
    shape = (layer.groups, 1, -1) if layer.transposed else (layer.groups, -1, 1)
    factor = factor.view(*shape, *[1] * len(layer.stride))
    weight = (layer.weight.unflatten(0, (layer.groups, -1)) * factor).flatten(0, 1)
    return replace(layer, weight=weight.to(layer.weight), bias=bias.to(layer.weight), norm=())
