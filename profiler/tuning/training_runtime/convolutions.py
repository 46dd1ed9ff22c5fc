"""Computes a module's convolutions as a plan says, each of the three passes in its own way."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from profiler.tuning.runtime.dispatch import MAX_NEW_SHAPES, first_line
from profiler.tuning.runtime.layer import Layer
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.rewrite import Pass, Steps, is_exact
from profiler.tuning.runtime.torch_private import is_plain_backward
from profiler.tuning.training_runtime.pass_check import PassCheck
from profiler.tuning.training_runtime.passes import LayerPass
from profiler.tuning.training_runtime.sites import (
    CONVOLUTION_FUNCTIONS,
    Operand,
    Site,
    site_of,
    split_arguments,
)

_Result = TypeVar("_Result")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter, type(None))


class _ByPasses(torch.autograd.Function):
    """It saves what torch's convolution saves, so that a checkpoint can recompute it with that."""

    @staticmethod
    def forward(
        ctx: Any, planned: "PlannedConvolution", x: Tensor, weight: Tensor, *bias: Tensor
    ) -> Tensor:
        ctx.planned = planned
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return planned.passes[Pass.OUTPUT](x, weight, *bias).detach()  # It must not be a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # DistributedDataParallel sends this for an output that no loss used.
            return (None,) * len(ctx.needs_input_grad)
        (x, weight), passes, layer = ctx.saved_tensors, ctx.planned.passes, ctx.planned.layer
        _, needs_x, needs_weight, *needs_bias = ctx.needs_input_grad
        if not is_plain_backward(grad):  # Torch's op has a second derivative and a rule for vmap.
            steps = layer.stride, layer.padding, layer.dilation
            geometry = *steps, layer.transposed, layer.output_padding, layer.groups
            x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
                grad, x, weight, None, *geometry, [needs_x, needs_weight, False]
            )
        else:
            x_grad = passes[Pass.INPUT_GRADIENT](grad, weight) if needs_x else None
            weight_grad = passes[Pass.WEIGHT_GRADIENT](grad, x) if needs_weight else None
        bias_grad = [grad.sum([0, *range(2, grad.dim())]) if it else None for it in needs_bias]
        return None, x_grad, weight_grad, *bias_grad


class PlannedConvolution:
    """The three passes of one site, each of which has been checked."""

    def __init__(self, site: Site, layer: Layer, y: Operand, steps: dict[Pass, Steps]) -> None:
        self.layer, check = layer, PassCheck(layer)
        self.passes = {name: LayerPass(site, layer, y, name, steps[name]) for name in Pass}
        for name in Pass:
            if steps[name] and not check.error(self.passes[name]) <= check.tolerance:
                raise ValueError(f"the rewrites change its {name}")

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the convolution, with a backward pass."""
        y: Tensor = _ByPasses.apply(self, x, weight, *([] if bias is None else [bias]))
        return y


def in_clean_state(work: Callable[[], _Result]) -> _Result:
    """Runs a function on a new thread, free of the caller's autocast, modes, hooks and tracing."""

    def run() -> _Result:
        # The caller may be one of autograd's own threads, which cannot take more work.
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class PlannedConvolutions:
    """Builds each site's passes when it is first met."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[Site, PlannedConvolution | None] = {}
        self._room = (1 + MAX_NEW_SHAPES) * len(plan.layers)  # Each new size compiles its kernels.

    def find(self, site: Site) -> PlannedConvolution | None:
        """Returns None for a convolution that stays as it was written."""
        if site not in self._known:
            if self._room <= 0:
                return None
            self._known[site] = in_clean_state(lambda: self._build(site))
        return self._known[site]

    def _build(self, site: Site) -> PlannedConvolution | None:
        if not (0 not in site.x.shape and (found := site.as_layer())):
            return None
        layer, plan = found[0], self._plan
        for table in (plan.layers, plan.layers_without_kernels):
            wanted = {it: tuple(plan._replace(layers=table).steps_for(layer, it)) for it in Pass}
            steps = {name: it if _suits(layer, it) else () for name, it in wanted.items()}
            if not any(steps.values()):
                break
            self._room -= 1
            try:
                return PlannedConvolution(site, *found, steps)
            except Exception as error:
                message = f"The tuned module runs {layer} in a slower way, since its plan failed"
                warnings.warn(f"{message}: {first_line(error)}", stacklevel=2)
        return None


def _suits(layer: Layer, steps: Steps) -> bool:
    return is_exact(layer, steps) and not any(step[0].unsafe_for(layer) for step in steps)


class Intercepting(TorchFunctionMode):
    """While this is entered, each convolution goes to what `find` returns for its site."""

    def __init__(self, find: Callable[[Site], Callable[..., Tensor] | None]) -> None:
        self._find = find

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in CONVOLUTION_FUNCTIONS:
            return func(*args, **(kwargs or {}))
        x, weight, bias, settings, named = split_arguments(*args, **(kwargs or {}))
        if all(type(each) in _PLAIN_TENSORS for each in (x, weight, bias)):
            if torch.is_autocast_enabled(device := x.device.type):
                x, weight, bias = autocast_to(torch.get_autocast_dtype(device), x, weight, bias)
            agree = (x.dtype, x.device) == (weight.dtype, weight.device)
            if agree and (planned := self._find(site_of(func, x, weight, bias, settings, named))):
                return planned(x, weight, bias)
        return func(x, weight, bias, *settings, **named)


def autocast_to(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    """Casts a convolution's operands as autocast does, which leaves float64 alone."""
    return [
        x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x
        for x in tensors
    ]
