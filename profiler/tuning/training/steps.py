"""Runs a workload's training step with any stand-in for its function, and touches no `.grad`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from profiler.workload.building import autocast_context, tensors_in
from profiler.workload.keywords import with_inputs
from profiler.workload.passes import Call, leaves_of, upstream_gradient
from profiler.workload.scenario import Skip, Workload


class TrainingStep:
    """A forward and a backward pass. Creating it runs the forward pass once."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        roots = [y for y in tensors_in(self.forward(workload.fn)) if y.requires_grad]
        if not roots:
            raise Skip("no output needs a gradient, so there is no backward pass to tune")
        self._upstream = [*map(upstream_gradient, roots)]
        inputs = tensors_in(workload.inputs)
        named = {f"input {index}": x for index, x in enumerate(inputs)}
        if isinstance(workload.fn, torch.nn.Module):
            named |= dict(workload.fn.named_parameters())
        else:  # A function finds its weights in its closure.
            weights = sorted(leaves_of(roots) - set(inputs), key=id)
            named |= {f"weight {index}": weight for index, weight in enumerate(weights)}
        self.leaves = {name: x for name, x in named.items() if x.requires_grad}

    def forward(self, fn: Callable[..., Any]) -> Any:
        """Runs the forward pass alone, with autograd on."""
        with autocast_context(self.workload) if self.workload.autocast else torch.enable_grad():
            return with_inputs(fn, self.workload.inputs)()

    def run(self, fn: Callable[..., Any], retain: bool = False) -> tuple[list[Tensor], list[Any]]:
        """Returns the outputs, and the gradient of each leaf, which may be None."""
        outputs, leaves = tensors_in(self.forward(fn)), [*self.leaves.values()]
        roots = [y for y in outputs if y.requires_grad]
        # A checkpoint may refuse `torch.autograd.grad`, so the gradients pass through `.grad`.
        before = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = None
            torch.autograd.backward(roots, self._upstream, retain)
            return [y.detach() for y in outputs], [leaf.grad for leaf in leaves]
        finally:
            for leaf, grad in zip(leaves, before, strict=True):
                leaf.grad = grad

    def call_of(self, fn: Callable[..., Any]) -> Call:
        """Returns a function of no arguments that runs the step."""
        return partial(self.run, fn)
