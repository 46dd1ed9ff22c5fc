"""Runs a model's forward pass once, and lists its convolutions."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.copies import copy_of_inputs
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Pass
from profiler.tuning.sites import ConvolutionCall, Site, intercepting
from profiler.workload.building import tensors_in
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload


@dataclass
class Survey:
    """`passes` counts the calls that a plan can take over, and `layers` has all that torch ran."""

    passes: Counter[tuple[ConvolutionCall, Pass]] = field(default_factory=Counter)
    sites: dict[ConvolutionCall, Site] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    has_backward_pass: bool = False

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes that the convolutions compute in."""
        return {layer.weight.dtype for layer in self.layers}


def survey(workload: Workload) -> Survey:
    """Makes the workload's forward call. The caller sets the grad mode."""
    found, ops = Survey(), list[ConvolutionCall]()
    scripted = isinstance(workload.fn, torch.jit.ScriptModule)

    def note_call(call: ConvolutionCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs = [torch.is_grad_enabled() and it.requires_grad for it in (x, weight)]
        found.passes.update(
            (call, name) for name, it in zip(Pass, (True, *needs), strict=True) if it
        )
        return call.as_written(x, weight, bias)

    def note_op(call: ConvolutionCall) -> Any:
        ops.append(call)

    forward = call_of(
        workload.fn, replace(workload, inputs=copy_of_inputs(workload.inputs), pass_=None)
    )
    with (
        torch.compiler.set_stance("force_eager"),
        intercepting(note_op, scripted=True),
        intercepting(lambda call: partial(note_call, call), scripted),
    ):
        found.has_backward_pass = any(y.requires_grad for y in tensors_in(forward()))
    sites = {call: call.site() for call in {*ops, *(call for call, _ in found.passes)}}
    found.sites = {call: site for call, _ in found.passes if (site := sites[call])}
    found.passes = Counter({key: n for key, n in found.passes.items() if key[0] in found.sites})
    found.layers = [site.layer for call in ops if (site := sites[call])]
    return found
