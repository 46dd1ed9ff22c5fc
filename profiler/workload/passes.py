"""Turns a function and its inputs into the call of one pass: forward, backward or both."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from profiler.workload.building import tensors_in
from profiler.workload.scenario import Workload

Call = Callable[[], Any]

_PERIOD = 65521  # a prime, so that it divides no usual tensor's rows


def call_of(fn: Callable[..., Any], workload: Workload) -> Call:
    """`fn` is the workload's own, or a scripted or compiled form. Grad mode is the caller's."""
    forward = partial(fn, *workload.inputs)
    if workload.pass_ in (None, "forward"):
        return forward
    weights = fn.parameters() if isinstance(fn, torch.nn.Module) else ()
    leaves = [t for t in [*tensors_in(workload.inputs), *weights] if t.requires_grad and t.is_leaf]
    alone = workload.pass_ == "backward"
    kept = forward() if alone else None
    upstream: list[torch.Tensor] = []

    def call() -> Any:
        output = kept if alone else forward()
        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not upstream:
            if not roots:
                raise ValueError("no output needs a gradient, so there is no backward pass")
            upstream.extend(map(_upstream_gradient, roots))
        torch.autograd.backward(roots, upstream, retain_graph=alone)
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None  # or the next call would add to it
        return output, gradients

    return call


def _upstream_gradient(output: torch.Tensor) -> torch.Tensor:
    """Random values that are the same on every device and in every dtype."""
    values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).bfloat16()
    flat = values.to(output.device, output.dtype).repeat(output.numel() // _PERIOD + 1)
    return torch.empty_like(output).copy_(flat[: output.numel()].view(output.shape))
