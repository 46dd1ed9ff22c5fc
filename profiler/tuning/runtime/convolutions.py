"""Computes single convolutions as a plan says, each of the three passes in its own way."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import convolutions_allow_tf32, is_plain_backward
from profiler.tuning.plan import ExamplePlan
from profiler.tuning.rewrite import Pass, Steps
from profiler.tuning.runtime.choosing import in_clean_state, usable_steps
from profiler.tuning.runtime.passes import LayerPass
from profiler.tuning.sites import ConvolutionCall, Site

MAX_NEW_SHAPES = 16  # Each new size compiles and checks its kernels.
MAX_KNOWN_CALLS = 10_000


class ByPasses(torch.autograd.Function):
    """It saves what torch's convolution saves, so that a checkpoint can recompute it with that."""

    @staticmethod
    def forward(ctx: Any, planned: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        """`planned` has a `layer`, its `output`, and any `gradients` that are rewritten."""
        ctx.planned = planned
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return planned.output(x, weight, *bias).detach()  # It must not be a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Leaves to torch each gradient that has no rewrites."""
        if grad is None:  # DistributedDataParallel sends this for an output that no loss used.
            return (None,) * len(ctx.needs_input_grad)
        (x, weight), layer = ctx.saved_tensors, ctx.planned.layer
        _, needs_x, needs_weight, *needs_bias = ctx.needs_input_grad
        # Only torch's op has a second derivative and a rule for vmap.
        passes = ctx.planned.gradients if is_plain_backward(grad) else {}
        for_x, for_weight = passes.get(Pass.INPUT_GRADIENT), passes.get(Pass.WEIGHT_GRADIENT)
        x_grad = weight_grad = None
        if any(from_torch := [needs_x and not for_x, needs_weight and not for_weight, False]):
            steps = layer.stride, layer.padding, layer.dilation
            geometry = *steps, layer.transposed, layer.output_padding, layer.groups
            x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
                grad, x, weight, None, *geometry, from_torch
            )
        x_grad = for_x(grad, weight) if needs_x and for_x else x_grad
        weight_grad = for_weight(grad, x) if needs_weight and for_weight else weight_grad
        bias_grad = [grad.sum([0, *range(2, grad.dim())]) if it else None for it in needs_bias]
        return None, x_grad if needs_x else None, weight_grad if needs_weight else None, *bias_grad


class PlannedConvolution:
    """One site's output, and those of its gradients that have steps.

    `in_graph`, the others are passes too, which gives their operands the site's layout.
    """

    def __init__(self, site: Site, steps: Mapping[Pass, Steps], in_graph: bool) -> None:
        self.layer, self.output = site.layer, LayerPass(site, Pass.OUTPUT, steps[Pass.OUTPUT])
        own = [name for name in steps if (steps[name] or in_graph) and name != Pass.OUTPUT]
        self.gradients = {name: LayerPass(site, name, steps[name]) for name in own}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the convolution, with a backward pass."""
        operands = x, weight, *([] if bias is None else [bias])
        if not torch.is_grad_enabled():
            return self.output(*operands)
        y: Tensor = ByPasses.apply(self, *operands)
        return y


class PlannedConvolutions:
    """Builds each call's passes when it is first met. `in_graph` says that Inductor gets them."""

    def __init__(self, plan: ExamplePlan, in_graph: bool) -> None:
        self._plan, self._in_graph = plan, in_graph
        self._known: dict[tuple[ConvolutionCall, bool], PlannedConvolution | None] = {}
        sites = [it for it in plan.sites if (it.steps if in_graph else it.steps_uncompiled)]
        self._weight_shapes = {site.convolution.weight_shape for site in sites}
        # A plan that was made for one layer may meet it at many sizes in one model.
        self._room = (1 + MAX_NEW_SHAPES) * max(len(sites), MAX_NEW_SHAPES)

    def __bool__(self) -> bool:
        return bool(self._weight_shapes)

    def find(self, call: ConvolutionCall) -> PlannedConvolution | None:
        """Returns None for a convolution that stays as it was written."""
        if call.weight.shape not in self._weight_shapes:
            return None
        if (key := (call, convolutions_allow_tf32())) not in self._known:
            is_capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if self._room <= 0 or is_capturing or len(self._known) > MAX_KNOWN_CALLS:
                return None
            self._known[key] = in_clean_state(lambda: self._build(call))
        return self._known[key]

    def _build(self, call: ConvolutionCall) -> PlannedConvolution | None:
        try:
            site = call.site()
        except RuntimeError:  # The call is wrong, and torch will say why.
            return None
        if not site:
            return None
        steps = {it: usable_steps(self._plan, site.layer, it, self._in_graph) for it in Pass}
        self._room -= any(steps.values())
        return PlannedConvolution(site, steps, self._in_graph) if any(steps.values()) else None
