"""Applies a plan to a module, and returns the module that stands in for the original."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.runtime.capture import Captured, capture, tensors_of
from profiler.tuning.runtime.matching import find_layers
from profiler.tuning.runtime.rewiring import Plan, restride, rewire
from profiler.tuning.runtime.rewrite import CallRewrite, FlatFunction
from profiler.tuning.runtime.torch_private import autocast_disabled, tree_flatten, tree_map_only


class Rewritten(torch.nn.Module):
    """Runs the rewritten graph on calls like the example, and the original on any other call."""

    def __init__(
        self, original: Any, inputs: Sequence[Any], captured: Captured, run: FlatFunction
    ) -> None:
        super().__init__()
        self.original, self.run, self.training = original, run, False
        self.unflatten_output = captured.unflatten_output
        self.input_strides = [x.stride() for x in captured.examples]
        self.device_type = captured.examples[0].device.type
        self.signature = self._signature(*_flatten_inputs(tuple(inputs)))

    def _signature(self, leaves: Sequence[Any], spec: object) -> object:
        """Returns all that the graph assumes about a call."""
        device = self.device_type
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return spec, kinds, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Computes what the original does. It warns if it has to run the original to do so."""
        leaves, spec = _flatten_inputs(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if (
            keywords
            or needs_grad
            or self.training
            or self._signature(leaves, spec) != self.signature
        ):
            message = "Tuned for inference on inputs like its example; this call runs the original."
            warnings.warn(message, stacklevel=4)
            return self.original(*inputs, **keywords)
        with autocast_disabled():
            return self.unflatten_output(self.run(*map(restride, tensors, self.input_strides)))


def _flatten_inputs(inputs: tuple[Any, ...]) -> tuple[Sequence[Any], object]:
    # Flattening takes as long as a kernel launch, so plain tensors skip it.
    return (inputs, None) if all(isinstance(x, Tensor) for x in inputs) else tree_flatten(inputs)


def apply_call_rewrites(
    fn: FlatFunction, rewrites: Sequence[CallRewrite], examples: list[Tensor]
) -> FlatFunction:
    """Wraps `fn` in each rewrite in turn, so that the last is the outermost."""
    with autocast_disabled():
        for rewrite in rewrites:
            fn = rewrite(fn, examples)
    return fn


def apply_plan(
    module: Any,
    inputs: Sequence[Any],
    plan: Plan,
    call_rewrites: Sequence[CallRewrite],
    tolerance: float,
) -> Rewritten:
    """Rewrites a module for inputs like these, and checks the result once against the module."""
    if getattr(module, "training", False) and not isinstance(module, torch.fx.GraphModule):
        raise ValueError("These rewrites are for inference. Call module.eval() first.")
    with torch.inference_mode(False), torch.no_grad():
        captured = capture(module, inputs)
        matches = find_layers(captured.graph)
        if missing := plan.keys() - {str(match.layer) for match in matches}:
            raise ValueError(
                f"This was tuned for a layer {min(missing)}, and this call has none. Give the "
                "shapes, dtype and autocast that it was tuned for, or tune again."
            )
        graph = rewire(captured, matches, plan)
        run = apply_call_rewrites(graph.forward, call_rewrites, captured.examples)
        tuned = Rewritten(module, inputs, captured, run)
        others = tree_map_only(Tensor, lambda x: x.roll(1), tuple(inputs))
        for a, b in zip(tensors_of(tuned(*others)), tensors_of(module(*others)), strict=True):
            if not (a.double() - b.double()).norm() <= tolerance * b.double().norm():
                raise ValueError("With these weights the rewrites change the result. Tune again.")
    return tuned
