"""Makes the backward pass of a compiled graph behave as that of its separate ops would."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from profiler.torch_compat import base_of, is_plain_backward, running_autograd_node

Gradients = Sequence[Tensor | None]


def hook_backward_pass(
    inputs: Sequence[Any], outputs: Sequence[Any], inputs_of_outputs: Sequence[set[int]]
) -> None:
    """Registers hooks on the `grad_fn` of one call's outputs.

    For each output, `inputs_of_outputs` has the positions of the inputs that it is computed from.
    """
    tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor)}
    input_bases = {id(base_of(x)) for x in tensors.values()}
    nodes: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for y, positions in zip(outputs, inputs_of_outputs, strict=True):
        if isinstance(y, Tensor) and y.grad_fn and id(base_of(y)) not in input_bases:
            # A view that is made after the compiled graph has run has a `grad_fn` of its own.
            result = base_of(y) if base_of(y).grad_fn else y
            nodes[result.grad_fn][result.output_nr] |= positions
    # An input is named by its gradient edge, or a leaf by its `id`, to keep no activation alive.
    sources = {i: (x.grad_fn, x.output_nr) if x.grad_fn else id(x) for i, x in tensors.items()}
    for node, inputs_by_output_nr in nodes.items():
        node.register_prehook(_refuse_second_derivative)
        node.register_hook(partial(_drop_unused, sources, inputs_by_output_nr))


def _refuse_second_derivative(grads: Gradients) -> None:
    """Torch's own refusal misses a graph that saves only intermediate values."""
    if not all(grad is None or is_plain_backward(grad) for grad in grads):
        raise RuntimeError(
            "A compiled training step has no second derivative and no batched gradients. For such "
            "a call, use the original module, which has the same parameters."
        )


def _drop_unused(
    sources: Mapping[int, object],
    inputs_by_output_nr: dict[int, set[int]],
    input_grads: Gradients,
    output_grads: Gradients,
) -> Gradients | None:
    """Gives None to inputs that only unused outputs depend on. An optimiser would act on zeros."""
    used = {number for number, grad in enumerate(output_grads) if grad is not None}
    # Nothing is dropped if every output is used, or if an input that was changed in place is. That
    # is an extra output of the node, whose dependencies are unknown.
    if not used < inputs_by_output_nr.keys():
        return None

    def sources_of(numbers: Iterable[int]) -> set[object]:
        return {sources.get(index) for number in numbers for index in inputs_by_output_nr[number]}

    unused = sources_of(inputs_by_output_nr) - sources_of(used)
    edges = running_autograd_node().next_functions
    found = (id(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in edges)
    return tuple(
        None if source in unused else grad for source, grad in zip(found, input_grads, strict=True)
    )
