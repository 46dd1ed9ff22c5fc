"""Replays a compiled function's forward and backward passes as two CUDA graphs.

The graphs own the saved activations, so they can serve one forward pass at a time. Any call that
they cannot serve rightly runs without them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from profiler.tuning.rewrites.cuda_graph import capture_stream, on_one_card
from profiler.tuning.runtime.dispatch import first_line
from profiler.tuning.runtime.flattening import restride
from profiler.tuning.runtime.torch_private import (
    backward_keeps_graph,
    clone_all,
    is_recomputed,
    own_cublas_workspace,
    version_of,
)

_MAX_WASTED_CAPTURES, _REPLAYS_THAT_PAY = 4, 20


class _Turn:
    """One forward pass holds this for as long as its backward pass may still come."""


class _Graphs:
    """The two captured passes, and the tensors whose addresses they have."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        """Raises RuntimeError if the function cannot be captured."""
        stream, self.replays = capture_stream(inputs[0].device), 0
        self.turn: Callable[[], _Turn | None] = lambda: None
        self._wanted = [x.requires_grad for x in inputs]
        copies = [
            x.new_empty_strided(x.shape, x.stride()).copy_(x.detach()).requires_grad_(wanted)
            for x, wanted in zip(inputs, self._wanted, strict=True)
        ]
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        # Libraries choose their plans in a first call. That must leave no mark.
        with torch.cuda.stream(stream), torch.random.fork_rng([stream.device]):
            versions, outputs = [*map(version_of, copies)], fn(*copies)
            _require_own_memory(outputs, copies)
            self.differentiable = [y.requires_grad for y in outputs]
            self._output_grads = [torch.zeros_like(y) for y in outputs if y.requires_grad]
            self._gradients_of(outputs, copies)
            del outputs
        torch.cuda.current_stream(stream.device).wait_stream(stream)
        # Parameters, and the buffers that it updates, are used where they are. The rest is copied.
        in_place = [
            isinstance(x, torch.nn.Parameter)
            or version_of(copy) != version
            or not torch.equal(x, copy)
            for x, copy, version in zip(inputs, copies, versions, strict=True)
        ]
        self._addresses = {i: x.data_ptr() for i, x in enumerate(inputs) if in_place[i]}
        self._copies = {i: x.detach() for i, x in enumerate(copies) if not in_place[i]}
        # Through `.data`, the capture meets none of the user's hooks or autograd nodes.
        for i in self._addresses:
            copies[i] = inputs[i].data.requires_grad_(self._wanted[i])
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # In this mode, other threads such as a DataLoader's may go on allocating memory.
        with own_cublas_workspace():
            with torch.cuda.graph(self._forward, None, stream, "thread_local"):
                outputs = fn(*copies)
            with torch.cuda.graph(self._backward, self._forward.pool(), stream, "thread_local"):
                self._input_grads = self._gradients_of(outputs, copies)
        self._outputs = [y.detach() for y in outputs]

    @property
    def kept_bytes(self) -> int:
        """The memory that it keeps outside the graphs' pool."""
        return sum(x.nbytes for x in (*self._copies.values(), *self._output_grads))

    def has_addresses_of(self, inputs: Sequence[Tensor]) -> bool:
        """Returns whether the parameters and buffers are still where they were."""
        return all(inputs[i].data_ptr() == address for i, address in self._addresses.items())

    def start_forward(self, inputs: Sequence[Tensor]) -> None:
        """Launches the forward pass."""
        for i, copy in self._copies.items():
            copy.copy_(inputs[i].detach())
        self._forward.replay()
        self.replays += 1

    def outputs(self) -> list[Tensor]:
        """Returns outputs with the function's own strides, which later replays do not overwrite."""
        return [restride(y.clone(), y.stride()) for y in self._outputs]

    def backward(self, grads: Sequence[Tensor]) -> list[Tensor | None]:
        """Returns gradients that later replays do not overwrite, and so can be accumulated."""
        wanted = (grad for grad, needed in zip(grads, self.differentiable, strict=True) if needed)
        for copy, grad in zip(self._output_grads, wanted, strict=True):
            copy.copy_(grad)
        self._backward.replay()
        found = iter(clone_all([grad for grad in self._input_grads if grad is not None]))
        return [None if grad is None else next(found) for grad in self._input_grads]

    def _gradients_of(self, outputs: Sequence[Tensor], inputs: list[Tensor]) -> list[Tensor | None]:
        roots = [y for y in outputs if y.requires_grad]
        leaves = [x for x, wanted in zip(inputs, self._wanted, strict=True) if wanted]
        # The activations are retained, so that the user may run the backward pass again.
        grads = torch.autograd.grad(roots, leaves, self._output_grads, True, allow_unused=True)
        # With other strides than its parameter's, autograd would copy a gradient once more.
        laid_out = (
            grad if grad is None else restride(grad, x.stride())
            for grad, x in zip(grads, leaves, strict=True)
        )
        return [next(laid_out) if wanted else None for wanted in self._wanted]


def _require_own_memory(outputs: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    if not all(isinstance(y, Tensor) and y.is_cuda and 0 not in y.stride() for y in outputs):
        raise RuntimeError("it returns something other than dense tensors on the card")
    storages = [x.untyped_storage().data_ptr() for x in (*outputs, *inputs)]
    if any(storages.count(each) > 1 for each in storages[: len(outputs)]):
        raise RuntimeError("an output shares its memory, which a copy would not")


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.graphs, ctx.turn = graphs, _Turn()
        graphs.turn = weakref.ref(ctx.turn)
        ctx.save_for_backward(*(x for x in inputs if isinstance(x, torch.nn.Parameter)))
        outputs = graphs.outputs()
        pairs = zip(outputs, graphs.differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, differentiable in pairs if not differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # This raises if a parameter has been changed since the forward pass.
        if ctx.turn is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        gradients = ctx.graphs.backward(grads)
        if not backward_keeps_graph():
            ctx.turn = ctx.graphs = None
        return None, *gradients


class Graphed:
    """Calls `fn`, through CUDA graphs wherever that gives the same results."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self.graphs: _Graphs | None = None
        self.failure = ""  # This says why nothing could be captured.
        self._captures_left = _MAX_WASTED_CAPTURES

    def __call__(self, *inputs: Any) -> Any:
        """Returns the function's outputs."""
        # A checkpoint wants the activations freed, and must see the same calls both times.
        if is_recomputed() or torch.cuda.is_current_stream_capturing():
            return self._fn(*inputs)
        if self.graphs and self.graphs.turn():
            return self._fn(*inputs)
        if self.graphs and not self.graphs.has_addresses_of(inputs):
            self.release()
        if not self.graphs and self._captures_left:
            self._capture(inputs)
        if not self.graphs:
            return self._fn(*inputs)
        self.graphs.start_forward(inputs)  # The GPU works while autograd records every parameter.
        return _Replay.apply(self.graphs, *inputs)

    def release(self, for_good_reason: bool = False) -> None:
        """Frees the graphs' memory. If that keeps happening too soon, it captures no more."""
        if self.graphs and not (for_good_reason or self.graphs.replays >= _REPLAYS_THAT_PAY):
            self._captures_left -= 1
        self.graphs = None

    def _capture(self, inputs: Sequence[Any]) -> None:
        try:
            is_dense = all(isinstance(x, Tensor) and 0 not in x.stride() for x in inputs)
            if not (is_dense and on_one_card([*inputs]) and any(x.requires_grad for x in inputs)):
                raise RuntimeError("it needs dense tensors on one card, and a gradient")
            self.graphs = _Graphs(self._fn, inputs)
        except torch.AcceleratorError:
            raise
        except RuntimeError as error:  # Where the memory ran out, the call itself may still fit.
            self._captures_left, self.failure = 0, first_line(error)
