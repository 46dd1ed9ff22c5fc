"""Copies of a user's module and inputs, so that measuring never changes the originals."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, is_lazy

from profiler.torch_compat import compile_like, map_tensors


def copy_module(fn: Callable[..., Any], memo: dict[int, Any] | None = None) -> Callable[..., Any]:
    """Deep-copies a module, including the tensors that torch refuses to copy.

    These are lazy buffers, and the computed weights of the older weight_norm and spectral_norm.
    `memo` is that of `deepcopy`.
    """
    modules = list(fn.modules()) if isinstance(fn, torch.nn.Module) else []
    values = [value for module in modules for value in vars(module).values()]
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    copies = {id(tensor): tensor.detach().clone() for tensor in computed}
    for buffer in filter(is_lazy, (each for m in modules for each in m.buffers(recurse=False))):
        copies[id(buffer)] = UninitializedBuffer()
        copies[id(buffer)].data = torch.empty(0, dtype=buffer.dtype, device=buffer.device)
    memo = {} if memo is None else memo
    memo.update(copies)
    result = copy.deepcopy(fn, memo)
    for module in modules:
        if isinstance(copied := memo.get(id(module)), torch.nn.Module):
            compile_like(copied, module)
    return result


def copy_inputs(inputs: Any, device: torch.device | None = None) -> Any:
    """Copies each tensor with its strides, since a slice or a transpose can take another kernel."""

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        tensor, requires_grad = tensor.detach(), tensor.requires_grad
        if 0 in tensor.stride() or (device and device != tensor.device):
            return tensor.to(device or tensor.device, copy=True).requires_grad_(requires_grad)
        result = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return result.copy_(tensor).requires_grad_(requires_grad)

    return map_tensors(copy_tensor, inputs)
