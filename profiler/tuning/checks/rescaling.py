"""Makes inputs and weights on which a wrong plan shows.

With fresh weights and untrained batch norms, each layer can shrink its input until the output
underflows, or is the last bias alone. A plan does not depend on the weights, so it can be checked
on others.
"""

from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import ConvolutionModule
from profiler.tuning.copies import modules_of
from profiler.tuning.snapshot import Snapshot

_MAX_FACTOR = 1000  # A larger weight could overflow float16.


def rescaled_weights(fn: Any, state: Snapshot, call: Callable[[], object]) -> list[Tensor] | None:
    """Returns values under which each convolution's output has a size of about 1, if it has any."""
    inside = (module for root in modules_of(fn) for module in root.modules())
    pending = {module for module in inside if isinstance(module, ConvolutionModule)}
    if not pending:
        return None

    def rescale(module: Any, inputs: Any, output: Tensor) -> Tensor:
        size = float(output.float().square().mean().sqrt())
        if module not in pending or not 0 < size < inf:
            return output
        pending.remove(module)
        factor = min(1 / size, _MAX_FACTOR)
        module.weight.mul_(factor)
        return output * factor

    with ExitStack() as stack, torch.no_grad():
        stack.callback(state.restore)
        for module in pending:
            if module.bias is not None:  # Otherwise a bias could make up all of that size.
                module.bias.zero_()
            stack.enter_context(module.register_forward_hook(rescale))
        call()
        return [x.detach().clone() for x in state.tensors]


def fresh_values(example: Tensor) -> Tensor:
    """Draws other values from the example's range. Indices and masks are shuffled instead."""
    x, fresh = example.detach(), torch.empty_like(example)
    if not (x.is_floating_point() and x.numel() and x.isfinite().all()):
        fresh.copy_(x.flatten()[torch.randperm(x.numel(), device=x.device)].view(x.shape))
    elif (bounds := [*map(float, x.aminmax())])[0] == bounds[1]:
        fresh.uniform_(bounds[0], bounds[0] + 1)
    else:
        deviation, mean = map(float, torch.std_mean(x.float()))
        fresh.normal_(mean, deviation).clamp_(*bounds)
    return fresh.requires_grad_(example.requires_grad)
