"""Turns a function and its inputs into the call of one pass: forward, backward or both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from profiler.workload.building import autocasting, tensors_in
from profiler.workload.scenario import Workload

Call = Callable[[], Any]

_PERIOD = 65521  # a prime, so that it divides no usual tensor's rows


class Trained(NamedTuple):
    output: Any
    input_gradients: list[torch.Tensor | None]
    weight_gradients: list[torch.Tensor | None]


def call_of(fn: Callable[..., Any], workload: Workload) -> Call:
    """`fn` is the workload's own, or a scripted or compiled form. Grad mode is the caller's."""
    forward: Call = partial(fn, *workload.inputs)
    if workload.autocast:
        forward = partial(_inside, autocasting(workload), forward)
    if workload.pass_ in (None, "forward"):
        return forward
    inputs = [
        tensor for tensor in tensors_in(workload.inputs) if tensor.requires_grad and tensor.is_leaf
    ]
    weights = fn.parameters() if isinstance(fn, torch.nn.Module) else ()
    leaves = [*inputs, *(weight for weight in weights if weight.requires_grad)]
    alone = workload.pass_ == "backward"
    kept = forward() if alone else None
    upstream: list[torch.Tensor] = []
    others: list[torch.Tensor] = []  # weights that a function finds by name

    def call() -> Any:
        output = kept if alone else forward()
        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not upstream:
            if not roots:
                raise ValueError("no output needs a gradient, so there is no backward pass")
            upstream.extend(map(_upstream_gradient, roots))
            others.extend(_leaves_of(roots) - set(leaves))
        torch.autograd.backward(roots, upstream, retain_graph=alone)
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves + others:
            leaf.grad = None  # or the next call would add to it
        return Trained(output, gradients[: len(inputs)], gradients[len(inputs) :])

    return call


def checked_tensors(result: Any) -> list[torch.Tensor]:
    """The weights' gradients are one tensor, since one that should be zero is all rounding."""
    if not isinstance(result, Trained):
        return [tensor.detach() for tensor in tensors_in(result)]
    weights = [gradient.to_dense().flatten() for gradient in tensors_in(result.weight_gradients)]
    return checked_tensors([result.output, result.input_gradients, weights and torch.cat(weights)])


def _leaves_of(roots: list[torch.Tensor]) -> set[torch.Tensor]:
    seen: set[Any] = set()
    nodes = {root.grad_fn for root in roots}
    while nodes := nodes - seen - {None}:
        seen |= nodes
        nodes = {after for node in nodes if node for after, _ in node.next_functions}
    return {node.variable for node in seen if hasattr(node, "variable")}


def _inside(context: AbstractContextManager[object], call: Call) -> Any:
    with context:
        return call()


def _upstream_gradient(output: torch.Tensor) -> torch.Tensor:
    """Random values that are the same on every device and in every dtype."""
    values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).bfloat16()
    flat = values.to(output.device, output.dtype).repeat(output.numel() // _PERIOD + 1)
    return torch.empty_like(output).copy_(flat[: output.numel()].view(output.shape))
