"""The callable that stands in for the original."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from profiler.tuning.runtime.capture import Captured, capture, tensors_of
from profiler.tuning.runtime.matching import find_sites
from profiler.tuning.runtime.rewiring import Plan, restride, rewire

Run = Callable[..., list[Tensor]]
Wrapper = Callable[[Run, list[Tensor]], Run]  # a rewrite of the whole call


def flattened(inputs: tuple[Any, ...]) -> tuple[Sequence[Any], object]:
    plain = all(isinstance(x, Tensor) for x in inputs)  # pytrees take as long as a launch
    return (inputs, None) if plain else tree_flatten(inputs)


class Rewritten(torch.nn.Module):
    """A call unlike the example, or one that needs gradients, goes to the original."""

    def __init__(self, original: Any, inputs: Sequence[Any], captured: Captured, run: Run) -> None:
        super().__init__()
        self.original, self.run, self.nest, self.training = original, run, captured.nest, False
        self.strides = [x.stride() for x in captured.examples]
        self.device_type = captured.examples[0].device.type
        self.kind = self.kind_of(*flattened(tuple(inputs)))

    def kind_of(self, leaves: Sequence[Any], spec: object) -> object:
        device = self.device_type
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return spec, kinds, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        leaves, spec = flattened(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if keywords or training or self.training or self.kind_of(leaves, spec) != self.kind:
            message = "Tuned for inference on inputs like its example; this call runs the original."
            warnings.warn(message, stacklevel=4)
            return self.original(*inputs, **keywords)
        with torch._C._DisableAutocast():
            return self.nest(self.run(*map(restride, tensors, self.strides)))


def wrapped(run: Run, wrappers: Sequence[Wrapper], examples: list[Tensor]) -> Run:
    with torch._C._DisableAutocast():
        for wrapper in wrappers:
            run = wrapper(run, examples)
    return run


def rewrite(
    module: Any, inputs: Sequence[Any], plan: Plan, wrappers: Sequence[Wrapper], tolerance: float
) -> Rewritten:
    if getattr(module, "training", False) and not isinstance(module, torch.fx.GraphModule):
        raise ValueError("These rewrites are for inference. Call module.eval() first.")
    with torch.inference_mode(False), torch.no_grad():
        captured = capture(module, inputs)
        sites = find_sites(captured.graph)
        if missing := plan.keys() - {str(site.layer) for site in sites}:
            raise ValueError(
                f"This was tuned for a layer {min(missing)}, and this call has none. Give the "
                "shapes, dtype and autocast that it was tuned for, or tune again."
            )
        run = wrapped(rewire(captured, sites, plan).forward, wrappers, captured.examples)
        tuned = Rewritten(module, inputs, captured, run)
        others = tree_map_only(Tensor, lambda x: x.roll(1), tuple(inputs))
        for a, b in zip(tensors_of(tuned(*others)), tensors_of(module(*others)), strict=True):
            if not (a.double() - b.double()).norm() <= tolerance * b.double().norm():
                raise ValueError("With these weights the rewrites change the result. Tune again.")
    return tuned
