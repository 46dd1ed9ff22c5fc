"""Turns a layer's rewrites into a graph for one of its three passes.

A rewrite changes the weight by differentiable ops, so autograd gives its gradients. Once traced,
a gradient's graph loses the forward ops that it does not need.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from profiler.torch_compat import autocast_disabled, make_fx
from profiler.tuning.layer import call_with_conversions, restride
from profiler.tuning.rewrite import Pass, Steps, apply_steps
from profiler.tuning.runtime.host_time import mutates, with_less_host_time
from profiler.tuning.sites import Operand, Site


class LayerPass:
    """One pass of one site. Its operands are (x, weight, *bias), (grad, weight) or (grad, x)."""

    def __init__(self, site: Site, name: Pass, steps: Steps) -> None:
        weight, *bias = map(Operand.of, site.layer.tensors)
        self.operands, self.result = {
            Pass.OUTPUT: ([site.x, weight, *bias], site.y),
            Pass.INPUT_GRADIENT: ([site.y, weight], site.x),
            Pass.WEIGHT_GRADIENT: ([site.y, site.x], weight),
        }[name]
        # An expanded tensor's gradient cannot have its strides.
        self._strides = None if 0 in self.result.strides else self.result.strides
        self.name, examples = name, [*map(site.empty, self.operands)]
        with torch.enable_grad():
            self._graph = make_fx(_pass_function(site, name, steps), "fake")(*examples)
        if name != Pass.OUTPUT:
            self._drop_forward_ops(examples)
        self._uncompiled = with_less_host_time(self._graph)

    def __call__(self, *operands: Tensor) -> Tensor:
        """Returns the result, with the strides that torch's own convolution would give it."""
        # A compiler traces this with stand-ins, which cannot meet a stored tensor.
        is_real = type(operands[0]) in (Tensor, torch.nn.Parameter)
        graph = self._uncompiled if is_real else self._graph
        with autocast_disabled():  # The operands have been cast already.
            result: Tensor = graph.forward(*self.laid_out(operands))
        return restride(result, self._strides) if self._strides else result

    def laid_out(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Gives the operands the strides that were traced. An expanded one has those already."""
        pairs = zip(operands, self.operands, strict=True)
        return [x if 0 in it.strides else restride(x, it.strides) for x, it in pairs]

    def _drop_forward_ops(self, examples: list[Tensor]) -> None:
        if mutates(self._graph):
            functional = torch.func.functionalize(self._graph)
            self._graph = make_fx(functional, "fake")(*examples)
        graph = self._graph.graph
        # This op takes both operands, although it reads only the sizes and strides of one.
        unread = 1 if self.name == Pass.INPUT_GRADIENT else 2
        backward = torch.ops.aten.convolution_backward.default
        for node in graph.find_nodes(op="call_function", target=backward):
            if not node.args[-1][2 - unread]:
                like = node.args[unread].meta["val"]
                with graph.inserting_before(node):
                    arguments = node.args[0], [*like.shape], [*like.stride()]
                    empty = graph.call_function(torch.ops.aten.new_empty_strided.default, arguments)
                node.update_arg(unread, empty)
        graph.eliminate_dead_code()
        self._graph.recompile()


def _pass_function(site: Site, name: Pass, steps: Steps) -> Callable[..., Tensor]:
    layer, has_bias = site.layer, site.layer.bias is not None
    is_direct = any(rewrite.computes == name for rewrite, *_ in steps)

    def output(x: Tensor, *tensors: Tensor) -> Tensor:
        rewritten = apply_steps(layer.with_tensors(tensors), steps)
        return call_with_conversions(rewritten, [x])

    def any_bias(grad: Tensor) -> list[Tensor]:
        """A rewrite may need a bias, though neither gradient depends on it."""
        return [grad.new_zeros(grad.size(1))] if has_bias else []

    def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
        if is_direct:
            return output(grad, weight, *any_bias(grad))
        x = grad.new_empty_strided(*site.x).requires_grad_()
        return torch.autograd.grad(output(x, weight, *any_bias(grad)), x, grad)[0]

    def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
        if is_direct:
            return apply_steps(layer, steps)(x, grad)
        weight = grad.new_empty_strided(*Operand.of(layer.weight)).requires_grad_()
        return torch.autograd.grad(output(x, weight, *any_bias(grad)), weight, grad)[0]

    if name == Pass.OUTPUT:  # Tracing counts a function's arguments.
        return lambda *operands: output(*operands)
    return input_gradient if name == Pass.INPUT_GRADIENT else weight_gradient
