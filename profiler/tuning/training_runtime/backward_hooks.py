"""Makes the backward pass of a compiled graph behave as that of its separate ops would."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from profiler.tuning.runtime.torch_private import base_of, is_plain_backward, running_autograd_node

Gradients = Sequence[Tensor | None]


def hook_backward_pass(
    inputs: Sequence[Any], outputs: Sequence[Any], inputs_of_outputs: Sequence[set[int]]
) -> None:
    """Hooks the autograd node of one call. Each output comes with the positions of its inputs."""
    tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor)}
    given = {id(base_of(x)) for x in tensors.values()}
    nodes: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for y, positions in zip(outputs, inputs_of_outputs, strict=True):
        if isinstance(y, Tensor) and y.grad_fn and id(base_of(y)) not in given:
            own = base_of(y) if base_of(y).grad_fn else y
            nodes[own.grad_fn][own.output_nr] |= positions
    # The hook must not keep an activation alive, so it knows one by its place in autograd's graph.
    sources = {i: (x.grad_fn, x.output_nr) if x.grad_fn else id(x) for i, x in tensors.items()}
    for node, inputs_of_slots in nodes.items():
        node.register_prehook(_refuse_second_derivative)
        node.register_hook(partial(_drop_unused, sources, inputs_of_slots))


def _refuse_second_derivative(grads: Gradients) -> None:
    """Torch's own refusal misses a graph that saves only intermediate values."""
    if not all(grad is None or is_plain_backward(grad) for grad in grads):
        raise RuntimeError(
            "A compiled training step has no second derivative and no batched gradients. For such "
            "a call, use the original module, which has the same parameters."
        )


def _drop_unused(
    sources: Mapping[int, object],
    inputs_of_slots: dict[int, set[int]],
    input_grads: Gradients,
    output_grads: Gradients,
) -> Gradients | None:
    """A head that the loss does not use must get None. An optimiser would act on zeros."""
    used = {slot for slot, grad in enumerate(output_grads) if grad is not None}
    if not used < inputs_of_slots.keys():  # A slot that is not known is an input that was changed.
        return None

    def sources_of(slots: Iterable[int]) -> set[object]:
        return {sources.get(index) for slot in slots for index in inputs_of_slots[slot]}

    unused = sources_of(inputs_of_slots) - sources_of(used)
    edges = running_autograd_node().next_functions
    found = (id(edge[0].variable) if hasattr(edge[0], "variable") else edge for edge in edges)
    return tuple(
        None if source in unused else grad for source, grad in zip(found, input_grads, strict=True)
    )
