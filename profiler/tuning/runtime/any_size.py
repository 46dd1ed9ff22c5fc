"""Computes convolutions with the rewrites that hold at any size, so that a new size costs nothing.

Nothing here is built or kept for a size, and a size may be one of a compiler's symbols.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import msgspec
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from profiler.torch_compat import autocast_disabled, convolutions_allow_tf32
from profiler.tuning.kernels.general_launch import GeneralCall
from profiler.tuning.layer import CHANNELS_LAST_FORMATS, Layer, to_channels_last, transform_operands
from profiler.tuning.plan import ExamplePlan, NamedSteps, Plan, SitePlan
from profiler.tuning.rewrite import Pass, Steps, apply_steps, exact_steps, is_generated
from profiler.tuning.rewrites import REWRITES
from profiler.tuning.rewrites.layout import channels_last
from profiler.tuning.runtime.choosing import in_clean_state, usable_steps
from profiler.tuning.runtime.convolutions import MAX_KNOWN_CALLS, ByPasses
from profiler.tuning.runtime.nodes import DRAWS_BY_LAYOUT, graphs_in, name_of, pinned, value_of
from profiler.tuning.sites import (
    CONVOLUTION_FUNCTIONS,
    ConvolutionCall,
    Operand,
    autocast_to,
    split_arguments,
)


def any_size_plan(plan: Plan) -> ExamplePlan:
    """Returns the plan for sizes that are no example's.

    If none was searched for, it is what is left of the examples' plans at any size.
    """
    if plan.any_size:
        return plan.any_size
    every = (site for it in plan.examples for site in it.sites)
    sites = [it for it in every if it.pass_ == Pass.OUTPUT and not it.is_from_block]
    compiles = any("inductor" in it.call_rewrites for it in plan.examples)
    return ExamplePlan(
        input_shapes=(),
        call_rewrites=("dynamo", "inductor") if compiles else (),
        sites=tuple(map(_at_any_size, sites)),
    )


def _at_any_size(site: SitePlan) -> SitePlan:
    def kept(steps: NamedSteps) -> NamedSteps:
        return tuple(step for step in steps if REWRITES[str(step[0])].takes_any_size)

    # Without the rest of its steps, a layer would only pay for its conversions.
    is_whole = kept(site.steps_uncompiled) == site.steps_uncompiled
    return msgspec.structs.replace(
        site,
        steps=kept(site.steps),
        steps_uncompiled=site.steps_uncompiled if is_whole else (),
        steps_without_kernels=kept(site.steps_without_kernels),
    )


@dataclass
class _Kernel:
    """Gives `ByPasses` a kernel's output, and leaves both gradients to torch."""

    layer: Layer
    gradients: dict[Pass, object] = field(default_factory=dict)

    def output(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return self.layer.with_tensors([weight, *bias])(x)


@dataclass
class AnySizeConvolution:
    """One kind of call. Its result has the layout that torch's own convolution would give it."""

    layer: Layer
    steps: Steps
    is_channels_last: bool

    def __post_init__(self) -> None:
        """Sets a kernel up once, since that takes the host longer than a call does."""
        self._kernel = apply_steps(self.layer, self.steps).compute
        self._first_steps = [step for step in self.steps if not is_generated((step,))]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the convolution, with a backward pass."""
        x, weight, bias = autocast_to(self.layer.weight.dtype, x, weight, bias)
        with autocast_disabled():
            layer = apply_steps(replace(self.layer, weight=weight, bias=bias), self._first_steps)
            if isinstance(self._kernel, GeneralCall):
                layer = self._kernel.computing(layer)
            [x] = transform_operands(layer, [x])
            if isinstance(self._kernel, GeneralCall) and torch.is_grad_enabled():
                y: Tensor = ByPasses.apply(_Kernel(layer), x, *layer.tensors)
            else:
                y = layer(x)
        for transform in reversed(layer.transforms.outputs):
            y = transform.inverse(y, *transform.args)
        return to_channels_last(y) if self.is_channels_last else y.contiguous()


class AnySizeConvolutions:
    """Finds each call's steps, and checks them at the first size that it meets.

    `in_graph` says that they are for a compiled training step, where Inductor leaves out the
    conversions between layers. That is in channels last unless the plan says otherwise.
    """

    def __init__(self, plan: ExamplePlan, in_graph: bool) -> None:
        self._plan, self._in_graph = plan, in_graph
        self._known: dict[object, AnySizeConvolution | None] = {}

    def __bool__(self) -> bool:
        return any(site.steps_uncompiled for site in self._plan.sites)

    def find(self, call: ConvolutionCall) -> AnySizeConvolution | None:
        """Returns None for a convolution that stays as it was written."""
        shape, strides = call.x
        if len(shape) != len(call.weight.shape) or 0 in shape:
            return None
        layout = strides[1] == 1, strides[-1] == 1
        key = call._replace(x=Operand((shape[1],), layout)), convolutions_allow_tf32()
        if key not in self._known:
            is_capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if is_capturing or len(self._known) > MAX_KNOWN_CALLS:
                return None
            try:
                self._known[key] = in_clean_state(lambda: self._build(call))
            except RuntimeError:  # The call may be wrong at this size, and torch will say why.
                return None
        return self._known[key]

    def _build(self, call: ConvolutionCall) -> AnySizeConvolution | None:
        if not (site := call.site()):
            return None
        steps = usable_steps(self._plan, site.layer, Pass.OUTPUT, self._in_graph)
        if not steps and self._in_graph and len(site.layer.stride) > 1:
            steps = exact_steps(site.layer, [(channels_last,)])
        asks_for_last = any(map(_has_channels_last, (call.x, call.weight)))
        is_last = asks_for_last and site.y.strides[1] == 1
        return AnySizeConvolution(site.layer, steps, is_last) if steps else None


def _has_channels_last(operand: Operand) -> bool:
    shape, strides = operand
    return len(shape) in CHANNELS_LAST_FORMATS and strides[1] == 1 and strides[-1] != 1


def replace_convolutions(graph: GraphModule, convolutions: AnySizeConvolutions) -> None:
    """Changes a training step's graph from Dynamo, whose sizes may be symbols."""
    for part in graphs_in(graph):
        for node in [*part.graph.nodes]:
            if node.op == "call_function" and node.target in CONVOLUTION_FUNCTIONS:
                _replace(node, convolutions)
            elif DRAWS_BY_LAYOUT.fullmatch(name_of(node)) and node.all_input_nodes:
                with part.graph.inserting_before(node):
                    operand = node.all_input_nodes[0]
                    node.replace_input_with(operand, part.graph.call_function(pinned, (operand,)))
        part.recompile()


def calls_in(graph: GraphModule) -> Iterator[ConvolutionCall]:
    """Yields the graph's convolutions, at the sizes that were traced."""
    nodes = (node for part in graphs_in(graph) for node in part.graph.nodes)
    return filter(None, (_call_of(it) for it in nodes if it.target in CONVOLUTION_FUNCTIONS))


def _replace(node: Node, convolutions: AnySizeConvolutions) -> None:
    if (call := _call_of(node)) and (found := convolutions.find(call)):
        tensors = split_arguments(*node.args, **node.kwargs)[:3]
        node.target, node.args, node.kwargs = _as_function(found), tensors, {}


def _call_of(node: Node) -> ConvolutionCall | None:
    x, weight, bias, settings, named = split_arguments(*node.args, **node.kwargs)
    if {*node.all_input_nodes} - {x, weight, bias}:  # Its padding is computed from a size.
        return None
    like = [
        it and torch.empty_strided(*Operand.of_example(value_of(it)), device="meta")
        for it in (x, weight, bias)
    ]
    call = ConvolutionCall.of(node.target, *like, *settings, **named)
    return call._replace(dtype=value_of(node).dtype, device=value_of(node).device)


def _as_function(found: AnySizeConvolution) -> Callable[..., Tensor]:
    def any_size_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return found(x, weight, bias)

    return any_size_convolution
