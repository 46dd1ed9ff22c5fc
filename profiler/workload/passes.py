"""Turns a function and its inputs into the call of one pass: forward, backward or both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from profiler.workload.building import autocast_context, tensors_in
from profiler.workload.keywords import with_inputs
from profiler.workload.scenario import Workload

Call = Callable[[], Any]

_GRADIENT_PERIOD = 65521  # A prime, so that the values do not repeat from row to row.


class TrainingResult(NamedTuple):
    """What a call with a backward pass returns."""

    output: Any
    input_gradients: list[torch.Tensor | None]
    weight_gradients: list[torch.Tensor | None]


def call_of(fn: Callable[..., Any], workload: Workload) -> Call:
    """Returns a function of no arguments that runs the workload's pass with `fn`.

    `fn` is the workload's own function, or a scripted or compiled form of it. The caller sets the
    grad mode.
    """
    forward: Call = with_inputs(fn, workload.inputs)
    if workload.autocast:
        forward = partial(_call_inside, autocast_context(workload), forward)
    if workload.pass_ in (None, "forward"):
        return forward
    inputs = [
        tensor for tensor in tensors_in(workload.inputs) if tensor.requires_grad and tensor.is_leaf
    ]
    weights = fn.parameters() if isinstance(fn, torch.nn.Module) else ()
    leaves = [*inputs, *(weight for weight in weights if weight.requires_grad)]
    backward_only = workload.pass_ == "backward"
    kept_output = forward() if backward_only else None
    upstream: list[torch.Tensor] = []
    captured_weights: list[torch.Tensor] = []  # A function finds these in its closure.

    def call() -> Any:
        output = kept_output if backward_only else forward()
        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not upstream:
            if not roots:
                raise ValueError("no output needs a gradient, so there is no backward pass")
            upstream.extend(map(upstream_gradient, roots))
            captured_weights.extend(leaves_of(roots) - set(leaves))
        torch.autograd.backward(roots, upstream, retain_graph=backward_only)
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves + captured_weights:
            leaf.grad = None  # Otherwise the next call would add to it.
        return TrainingResult(output, gradients[: len(inputs)], gradients[len(inputs) :])

    return call


def checked_tensors(result: Any) -> list[torch.Tensor]:
    """Lists the tensors of a call's result that the output check compares.

    The weights' gradients are joined into one tensor. Alone, a gradient that should be zero would
    be all rounding error.
    """
    if not isinstance(result, TrainingResult):
        return [tensor.detach() for tensor in tensors_in(result)]
    weights = [gradient.to_dense().flatten() for gradient in tensors_in(result.weight_gradients)]
    return checked_tensors([result.output, result.input_gradients, weights and torch.cat(weights)])


def autograd_nodes(roots: list[torch.Tensor]) -> set[Any]:
    """Returns the nodes that a backward pass from these tensors would run."""
    seen: set[Any] = set()
    nodes = {root.grad_fn for root in roots}
    while nodes := nodes - seen - {None}:
        seen |= nodes
        nodes = {after for node in nodes if node for after, _ in node.next_functions}
    return seen


def leaves_of(roots: list[torch.Tensor]) -> set[torch.Tensor]:
    """Returns the tensors that a backward pass from these would give a gradient."""
    return {node.variable for node in autograd_nodes(roots) if hasattr(node, "variable")}


def _call_inside(context: AbstractContextManager[object], call: Call) -> Any:
    with context:
        return call()


def upstream_gradient(output: torch.Tensor) -> torch.Tensor:
    """Returns random values that are the same on every device and in every dtype."""
    values = torch.randn(_GRADIENT_PERIOD, generator=torch.Generator().manual_seed(0)).bfloat16()
    flat = values.to(output.device, output.dtype).repeat(output.numel() // _GRADIENT_PERIOD + 1)
    return torch.empty_like(output).copy_(flat[: output.numel()].view(output.shape))
