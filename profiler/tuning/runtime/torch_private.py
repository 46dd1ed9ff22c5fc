"""The parts of torch's private API that applying a plan needs."""

import io
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only

__all__ = [
    "autocast_disabled",
    "make_fx",
    "op_schema",
    "reload_script_module",
    "tree_flatten",
    "tree_map_only",
]

# This turns autocast off for every device, and is much quicker to enter than torch.autocast.
autocast_disabled = torch._C._DisableAutocast


def reload_script_module(module: Any) -> Any:
    """Returns a copy of a TorchScript module. `torch.jit.load` is not public in every version."""
    jit: Any = torch.jit
    return jit._serialization.load(io.BytesIO(module.save_to_buffer()))


def op_schema(node: torch.fx.Node) -> Any:
    """Returns the schema of the ATen op that a node calls, or None for any other node."""
    return getattr(node.target, "_schema", None)
