"""Gives a compiled graph its second derivative and its batched gradients.

Inductor's backward pass has neither. So for `create_graph` and `is_grads_batched`, the graph runs
again as it was written, from the same values and random numbers, and autograd differentiates that.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from profiler.torch_compat import base_of, version_of
from profiler.tuning.layer import restride
from profiler.tuning.runtime.dependencies import dependencies_in
from profiler.tuning.runtime.nodes import bases_changed_by, example_of, example_tensors_of, name_of


class WrittenGraph:
    """A graph from Dynamo, and the positions of the inputs that a call of it changes.

    Only the `overwritten` ones need a copy from before the call.
    """

    def __init__(self, graph: GraphModule) -> None:
        self.forward = graph.forward
        inputs = graph.graph.find_nodes(op="placeholder")
        changed = {base for node in graph.graph.nodes for base in bases_changed_by(node)}
        self.statistics = {at for at, node in enumerate(inputs) if _is_statistic(node)}
        self.overwritten = [
            at
            for at, node in enumerate(inputs)
            if any(id(base_of(x)) in changed for x in example_tensors_of(node))
            and at not in self.statistics
        ]
        # It would be a further output of the compiled graph, which cannot be recomputed.
        self.changes_an_activation = any(
            not example_of(inputs[at]).is_leaf for at in self.overwritten
        )
        tensors = {
            at: example_of(node) for at, node in enumerate(inputs) if example_tensors_of(node)
        }
        # A step can be bound by the host, so each call looks only at the inputs that matter.
        self.activations = [
            at
            for at, x in tensors.items()
            if x.requires_grad and not isinstance(x, torch.nn.Parameter)
        ]
        self.watched = [at for at in tensors if at not in {*self.statistics, *self.overwritten}]
        self.inputs_of_outputs = dependencies_in(graph.graph).inputs_of_outputs()


class Placement(NamedTuple):
    """Where an output lies within the tensor that autograd knows it as a view of."""

    base_strides: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, y: Tensor, base: Tensor) -> "Placement | None":
        """Returns None for an output that is no view."""
        offset = int(y.storage_offset() - base.storage_offset())
        return None if y is base else cls(base.stride(), y.shape, y.stride(), offset)


class Recomputation:
    """What one call of a graph starts from. It must be made before that call."""

    def __init__(self, graph: WrittenGraph, inputs: Sequence[Any]) -> None:
        self._graph, self._inputs = graph, inputs
        self._before = {at: inputs[at].detach().clone() for at in graph.overwritten}
        self._versions = self._watched_versions()
        self._device = next(
            (x.device for x in inputs if getattr(x, "is_cuda", False)), torch.device("cpu")
        )
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._cpu_state, self._card_state = torch.get_rng_state(), None
        if kind == "cuda" and not torch.cuda.is_current_stream_capturing():
            self._card_state = torch.cuda.get_rng_state(self._device)

    def gradients(
        self, outputs: Mapping[int, Mapping[int, Placement | None]], grads: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """Returns the gradients of the inputs, by their positions.

        For each of `grads`, `outputs` has the positions of the outputs that it is for.
        """
        if self._watched_versions() != self._versions:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an "
                "inplace operation since the tuned model's forward pass."
            )
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            stand_ins = [self._stand_in(at, x) for at, x in enumerate(self._inputs)]
            with self._as_in_the_call():
                results = self._graph.forward(*stand_ins)
            pairs = [
                pair
                for number, placements in outputs.items()
                if (grad := grads[number]) is not None
                for pair in _shared_out(grad, placements, results)
            ]
        wanted = {at: x for at, x in enumerate(stand_ins) if getattr(x, "requires_grad", False)}
        found = torch.autograd.grad(
            [y for y, _ in pairs],
            [*wanted.values()],
            [grad for _, grad in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
        return {at: grad for at, grad in zip(wanted, found, strict=True) if grad is not None}

    def _watched_versions(self) -> list[int]:
        """A tensor that was made under `inference_mode` has no counter."""
        watched = map(self._inputs.__getitem__, self._graph.watched)
        return [*map(version_of, filterfalse(Tensor.is_inference, watched))]

    def _stand_in(self, at: int, x: Any) -> Any:
        """A stand-in keeps the gradient from the input's hooks, and any write from the input."""
        if not isinstance(x, Tensor):  # It is a size.
            return x
        if at in self._before:
            (copy := x.clone()).data.copy_(self._before[at])
            return copy
        return x.view_as(x) if x.requires_grad else x.clone()

    @contextmanager
    def _as_in_the_call(self) -> Iterator[None]:
        cards = [] if self._card_state is None else [self._device]
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(cards))
            stack.enter_context(torch.autocast(self._device.type, *self._autocast))
            torch.set_rng_state(self._cpu_state)
            if self._card_state is not None:
                torch.cuda.set_rng_state(self._card_state, self._device)
            yield


def _is_statistic(node: Node) -> bool:
    """A norm updates its statistics and its count of batches, but no result depends on those."""
    return not getattr(example_of(node), "requires_grad", True) and all(
        (name_of(user) in ("batch_norm", "instance_norm") and node in user.args[1:3])
        or (name_of(user) == "add_" and not user.users and user.args[0] is node)
        for user in node.users
    )


def _shared_out(
    grad: Tensor, placements: Mapping[int, Placement | None], results: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs outputs with their parts of a base's gradient, so that each element counts once."""
    if whole := [at for at, placement in placements.items() if placement is None]:
        yield results[whole[0]], grad
        return
    for at, placement in placements.items():
        assert placement
        base_strides, shape, strides, offset = placement
        shape = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        grad = restride(grad, base_strides).clone()
        part = grad.as_strided(shape, strides, offset)
        yield results[at][(*map(slice, shape),)], part.clone()
        part.zero_()
