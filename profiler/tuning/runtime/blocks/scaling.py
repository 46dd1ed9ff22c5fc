"""A convolution and its product with a number are one convolution, of the scaled weight and bias.

The add and the activation that follow are then the layer's own, so a kernel can fuse them.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder
from profiler.tuning.runtime.nodes import value_of
from profiler.tuning.sites import CONVOLUTION_FUNCTIONS, split_arguments

_PRODUCTS = operator.mul, torch.mul, torch.ops.aten.mul.Tensor
_MAX_FACTOR = 16  # Beyond this or its reciprocal, a weight could leave the range of float16.


def _factor(node: Node) -> Any:
    return next((it for it in node.args if isinstance(it, int | float)), 0)


def _ends_block(node: Node) -> bool:
    if node.target not in _PRODUCTS or node.kwargs or len(node.all_input_nodes) != 1:
        return False
    [conv] = node.all_input_nodes
    is_own = conv.target in CONVOLUTION_FUNCTIONS and len(conv.users) == 1
    return is_own and 1 / _MAX_FACTOR <= abs(_factor(node)) <= _MAX_FACTOR


def _replace(node: Node, builder: Builder) -> Node:
    [conv] = node.all_input_nodes
    x, *tensors, settings, named = split_arguments(*conv.args, **conv.kwargs)
    weight, bias = (it and builder.call(torch.mul, it, _factor(node), at=conv) for it in tensors)
    function: Any = conv.target
    scaled = builder.call(function, x, weight, bias, *settings, value=value_of(node), at=conv)
    scaled.kwargs = dict(named)
    return scaled


fold_scale = BlockRewrite(_ends_block, _replace)
