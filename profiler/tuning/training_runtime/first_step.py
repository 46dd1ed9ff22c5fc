"""Compares one compiled step with the original's, since another torch may compile it wrongly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.runtime.flattening import tensors_of
from profiler.tuning.runtime.module_copy import copy_original, without_hooks
from profiler.tuning.runtime.torch_private import autocast_disabled, tree_map_only
from profiler.tuning.training_runtime.step import StepProgram

_MAX_SIZE_RATIO = 2  # Rounding can turn a deep model's gradient, but it hardly changes its length.


def check_first_step(
    program: StepProgram, module: torch.nn.Module, args: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """Raises ValueError if the outputs or the gradients differ. Both steps run on copies."""
    theirs = _step_on_copy(lambda copy, args, named: copy(*args, **named), module, args, keywords)
    ours = _step_on_copy(program, module, args, keywords)
    program.release_graphs(for_good_reason=True)
    for name, found, expected in zip(("outputs", "gradients"), ours, theirs, strict=True):
        size = float(expected.norm())
        if not expected.isfinite().all():  # Float16 can overflow, and then shows nothing.
            continue
        is_near = found.shape == expected.shape and (
            (found - expected).norm() <= program.plan.tolerance * size
        )
        if not (is_near and size <= _MAX_SIZE_RATIO * found.norm() <= _MAX_SIZE_RATIO**2 * size):
            raise ValueError(f"compiling changes its {name}")


def _step_on_copy(
    call: Callable[..., Any], module: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    """Returns all the outputs as one vector, and all the gradients as another."""
    copy = copy_original(module)
    copy.zero_grad()
    inputs = tree_map_only(
        Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, dict(keywords))
    )
    leaves = [*tensors_of(inputs), *copy.parameters()]
    cards = {x.device for x in leaves if x.is_cuda}
    with torch.random.fork_rng([*cards]), torch.enable_grad(), without_hooks(copy):
        outputs = [y for y in tensors_of(call(copy, *inputs)) if y.requires_grad]
        with autocast_disabled():
            # Any fixed values will do, if they differ from element to element.
            ramps = (torch.arange(y.numel(), device=y.device) % 13 - 6 for y in outputs)
            upstream = [
                it.view(y.shape).to(y.dtype) / 8 for it, y in zip(ramps, outputs, strict=True)
            ]
            torch.autograd.backward(outputs, upstream, retain_graph=True)
    gradients = [x.grad.to_dense() for x in leaves if x.grad is not None]
    return [_joined(outputs), _joined(gradients)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    parts = [x.detach().flatten().cpu() for x in tensors]
    return torch.cat([torch.zeros(1), *parts])  # This also widens 16 bits to 32.
