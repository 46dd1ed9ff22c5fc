"""Makes the backward pass of a compiled graph behave as that of its separate ops would."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import (
    allow_retaining,
    backward_keeps_graph,
    base_of,
    is_plain_backward,
    running_autograd_node,
)
from profiler.tuning.runtime.recomputing import Placement, Recomputation, WrittenGraph

Gradients = Sequence[Tensor | None]
_Outputs = dict[int, dict[int, Placement | None]]  # These are positions, by a node's `output_nr`.


def with_backward_hooks(fn: Callable[..., Any], written: WrittenGraph) -> Callable[..., Any]:
    """Returns a function that calls a compiled graph, and hooks the `grad_fn` of its outputs."""

    def run(*inputs: Any) -> Any:
        recomputation = Recomputation(written, inputs)
        outputs = fn(*inputs)
        _hook(inputs, outputs, written, recomputation)
        return outputs

    return run


def _hook(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    written: WrittenGraph,
    recomputation: Recomputation,
) -> None:
    # An input is named by its gradient edge, or a leaf by its `id`.
    sources: list[object] = [*map(id, inputs)]
    input_bases = {*sources, *(id(base_of(inputs[at])) for at in written.activations)}
    for at in written.activations:
        if (x := inputs[at]).grad_fn:
            sources[at] = x.grad_fn, x.output_nr
    nodes: dict[Any, _Outputs] = defaultdict(lambda: defaultdict(dict))
    for at, y in enumerate(outputs):
        if isinstance(y, Tensor) and y.grad_fn and id(base_of(y)) not in input_bases:
            # A view that is made after the compiled graph has run has a `grad_fn` of its own.
            result = base_of(y) if base_of(y).grad_fn else y
            nodes[result.grad_fn][result.output_nr][at] = Placement.of(y, result)
    for node, by_number in nodes.items():
        hooks = _Hooks(sources, by_number, written.inputs_of_outputs, recomputation)
        allow_retaining(node)
        node.register_prehook(hooks.before)
        node.register_hook(hooks.after)


class _Hooks:
    def __init__(
        self,
        sources: Sequence[object],
        outputs: _Outputs,
        inputs_of_outputs: Sequence[set[int]],
        recomputation: Recomputation,
    ) -> None:
        self._sources, self._outputs, self._inputs_of_outputs = sources, outputs, inputs_of_outputs
        self._recomputation: Recomputation | None = recomputation
        self._set_aside: Gradients | None = None

    def before(self, grads: Gradients) -> Gradients | None:
        """The compiled pass cannot be skipped, so where its result is of no use it gets zeros."""
        self._set_aside = None
        if all(grad is None or is_plain_backward(grad) for grad in grads):
            return None
        self._set_aside = grads
        return tuple(
            None if it is None else torch.zeros(it.shape, dtype=it.dtype, device=it.device)
            for it in grads
        )

    def after(self, input_grads: Gradients, output_grads: Gradients) -> Gradients | None:
        recomputation, grads, self._set_aside = self._recomputation, self._set_aside, None
        if not backward_keeps_graph():
            self._recomputation = None  # It holds the inputs, which may be large.
        if grads is None:
            return self._without_unused(input_grads, output_grads)
        if recomputation is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        found: dict[object, Tensor] = {}
        for at, grad in recomputation.gradients(self._outputs, grads).items():
            source = self._sources[at]
            found[source] = found[source] + grad if source in found else grad
        pairs = zip(_sources_of_edges(), input_grads, strict=True)
        return tuple(None if grad is None else found.pop(source, None) for source, grad in pairs)

    def _without_unused(self, input_grads: Gradients, output_grads: Gradients) -> Gradients | None:
        """Gives None to inputs that only unused outputs need. An optimiser would act on zeros."""
        used = {number for number, grad in enumerate(output_grads) if grad is not None}
        if not used < self._outputs.keys():
            return None
        unused = self._sources_of(self._outputs) - self._sources_of(used)
        pairs = zip(_sources_of_edges(), input_grads, strict=True)
        return tuple(None if source in unused else grad for source, grad in pairs)

    def _sources_of(self, numbers: Iterable[int]) -> set[object]:
        outputs = (at for number in numbers for at in self._outputs[number])
        return {self._sources[at] for output in outputs for at in self._inputs_of_outputs[output]}


def _sources_of_edges() -> list[object]:
    edges = running_autograd_node().next_functions
    return [id(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in edges]
