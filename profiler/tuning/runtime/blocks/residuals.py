"""A leaky relu is invertible, so a skip connection can recover its input from its output.

A vocoder's block is x + f(leaky_relu(x)), where x comes from another layer. Both x and its
activation would be stored, the second by a pass of its own. Here only the activation is, by the
kernel that makes x. The kernel that adds x undoes the activation as it loads it.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder
from profiler.tuning.runtime.nodes import value_of
from profiler.tuning.sites import CONVOLUTION_FUNCTIONS

_ADDS = operator.add, torch.add, torch.ops.aten.add.Tensor
_LEAKY_RELUS = F.leaky_relu, torch.ops.aten.leaky_relu.default
_MIN_SLOPE = 1 / 16  # With less, small values would lose too many of their bits in float16.


def _adds_a_convolution(node: Node) -> bool:
    """Returns whether this node adds two tensors, of which one is a convolution's output."""
    is_add = node.target in _ADDS and len(node.all_input_nodes) == 2 and not node.kwargs
    return is_add and any(it.target in CONVOLUTION_FUNCTIONS for it in node.all_input_nodes)


def _slope_of(node: Node) -> float:
    """Returns the slope of a leaky relu that only convolutions read, and 0 for any other node."""
    names = "input", "negative_slope", "inplace"
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    if node.target not in _LEAKY_RELUS or given.get("inplace") or len(node.all_input_nodes) > 1:
        return 0
    is_only_read = all(user.target in CONVOLUTION_FUNCTIONS for user in node.users)
    return float(given.get("negative_slope", 0.01)) if is_only_read else 0


def _activations_of(x: Node) -> list[Node]:
    """Returns the equal leaky relus of a layer's output, if only later adds read it as well."""
    found = sorted(user for user in x.users if not _adds_a_convolution(user))
    slopes = {*map(_slope_of, found)}
    is_undone = len(slopes) == 1 and _MIN_SLOPE <= min(slopes) < 1 and found[0] is min(x.users)
    is_layer = x.target in CONVOLUTION_FUNCTIONS or _adds_a_convolution(x)
    return found if is_undone and is_layer else []


def _ends_block(node: Node) -> bool:
    return _adds_a_convolution(node) and any(map(_activations_of, node.all_input_nodes))


def _replace(node: Node, builder: Builder) -> Node:
    """Rewires every add that reads the same tensor, so that nothing needs that tensor any more."""
    for x in node.all_input_nodes:
        if found := _activations_of(x):
            inverse = found[0], 1 / _slope_of(found[0])
            for repeated in found[1:]:
                repeated.replace_all_uses_with(found[0])
                repeated.graph.erase_node(repeated)
            for add in [*filter(_adds_a_convolution, x.users)]:
                undone = builder.call(F.leaky_relu, *inverse, value=value_of(x), at=add)
                add.replace_input_with(x, undone)
    return builder.call(torch.add, *node.args, value=value_of(node))


activate_first = BlockRewrite(_ends_block, _replace, needs_inductor=True, in_training=False)
