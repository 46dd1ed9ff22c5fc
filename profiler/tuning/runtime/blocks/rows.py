"""A 1-d convolution is a 2-d one on an image of one row.

Torch has channels last for images alone. Without it, cuDNN transposes the operands of each of a
layer's three passes, and its result. As images, they keep that layout through a whole step.
"""

from typing import Any

import torch
from torch.fx import Node

from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder, is_fixed_float, per_axis
from profiler.tuning.runtime.nodes import value_of
from profiler.tuning.sites import split_arguments

# These are each function's 2-d form and its settings in order.
_FORMS: dict[object, tuple[Any, tuple[str, ...]]] = {
    torch.conv1d: (torch.conv2d, ("stride", "padding", "dilation", "groups")),
    torch.conv_transpose1d: (
        torch.conv_transpose2d,
        ("stride", "padding", "output_padding", "groups", "dilation"),
    ),
}
_DEFAULTS = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}


def _ends_block(node: Node) -> bool:
    return node.target in _FORMS and is_fixed_float(value_of(node), 3)


def _replace(node: Node, builder: Builder) -> Node:
    x, weight, bias, settings, named = split_arguments(*node.args, **node.kwargs)
    function, names = _FORMS[node.target]
    given = _DEFAULTS | dict(zip(names, settings, strict=False)) | dict(named)

    def with_height(name: str) -> Any:
        is_by_axis = name != "groups" and not isinstance(given[name], str)
        return (_DEFAULTS[name], *per_axis(given[name], 1)) if is_by_axis else given[name]

    x, weight = (builder.call(torch.unsqueeze, it, 2) for it in (x, weight))
    y = value_of(node)
    image = builder.call(function, x, weight, bias, *map(with_height, names), value=y.unsqueeze(2))
    return builder.call(torch.squeeze, image, 2, value=y)


one_row_images = BlockRewrite(_ends_block, _replace, needs_inductor=True, in_inference=False)
