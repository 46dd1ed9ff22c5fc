"""Replays a function's forward pass, and its backward pass if it has one, as CUDA graphs.

The graphs read the weights where they are. They own the saved activations, so they can serve one
forward pass at a time. Any call that they cannot serve rightly runs without them.

The backward graph reuses each activation's memory once it has read it, as eager mode does. So a
backward pass under `retain_graph` runs uncaptured, on what the forward graph has left.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from profiler.errors import summarise
from profiler.torch_compat import (
    backward_keeps_graph,
    borrowed,
    clone_all,
    is_recomputed,
    version_of,
)
from profiler.tuning.layer import restride
from profiler.tuning.runtime.capturing import CannotCapture, card_for, require_no_host_work

_MAX_CAPTURES = 64  # A block that is repeated between graph breaks has one for each set of weights.


class _Turn:
    """One forward pass holds this for as long as its backward pass may still come."""


class _Graphs:
    """The captured passes, and the tensors whose addresses they have."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Tensor], weights: set[int]) -> None:
        device = inputs[0].device
        self.card, self.turn = card_for(device), _no_turn
        is_wanted = [x.requires_grad and torch.is_grad_enabled() for x in inputs]
        copies = [
            x.new_empty_strided(x.shape, x.stride()).copy_(x.detach()).requires_grad_(wanted)
            for x, wanted in zip(inputs, is_wanted, strict=True)
        ]
        versions = [*map(version_of, copies)]
        # Libraries choose their plans in a first call. That must leave no mark.
        with torch.random.fork_rng([device]):
            self._warm_up(fn, copies)
            require_no_host_work(lambda: self._warm_up(fn, copies))
        # The weights, and whatever it writes to, are used where they are. The rest is copied.
        self.is_in_place = [
            i in weights or version_of(copy) != versions[i] or not torch.equal(x, copy)
            for i, (x, copy) in enumerate(zip(inputs, copies, strict=True))
        ]
        self._copies = {i: x.detach() for i, x in enumerate(copies) if not self.is_in_place[i]}
        # Through `.data`, the capture meets none of the user's hooks or autograd nodes.
        for i in compress(range(len(inputs)), self.is_in_place):
            copies[i] = inputs[i].data.requires_grad_(is_wanted[i])
        # With `max_split_size_mb` set, the allocator would not split the large block below.
        splits = torch.cuda.memory_stats(device).get("max_split_size", 0) == -1
        with self.card.capturing() as self._forward:
            if splits:
                # Allocating and freeing this leaves one segment for all the activations. The
                # backward pass can then merge small freed ones into room for a large gradient.
                torch.empty(self._saved_bytes, dtype=torch.uint8, device=device)
            outputs = _saving_until_read(fn, copies, {})
        if any(self.differentiable):
            with self.card.capturing(self._forward) as self._backward:
                self._input_grads = _gradients_of(outputs, copies, self._output_grads)
            self._autograd_graph = outputs, copies
            for weight in compress(copies, self.is_in_place):
                weight.data = borrowed(weight)  # Our graph must not keep a replaced weight alive.
        self._outputs = [y.detach() for y in outputs]
        pools = (
            it
            for it in torch.cuda.memory_snapshot()
            if it["segment_pool_id"] == self._forward.pool()
        )
        self.pool_bytes = sum(segment["total_size"] for segment in pools)
        self.kept_bytes = sum(x.nbytes for x in (*self._copies.values(), *self._output_grads))

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns outputs with the function's own strides, which later replays do not overwrite."""
        with self.card:
            for i, copy in self._copies.items():
                copy.copy_(x.detach() if (x := inputs[i]).requires_grad else x)
            self._forward.replay()
            return [restride(y.clone(), y.stride()) for y in self._outputs]

    def backward(self, grads: Sequence[Tensor], retain: bool) -> list[Tensor | None]:
        """Returns gradients that later replays do not overwrite, and so can be accumulated."""
        wanted = (grad for grad, needed in zip(grads, self.differentiable, strict=True) if needed)
        with self.card:
            for copy, grad in zip(self._output_grads, wanted, strict=True):
                copy.copy_(grad)
            if retain:
                results = _gradients_of(*self._autograd_graph, self._output_grads)
            else:
                self._backward.replay()
                results = self._input_grads
            found = iter(clone_all([grad for grad in results if grad is not None]))
        return [None if grad is None else next(found) for grad in results]

    def _warm_up(self, fn: Callable[..., Any], inputs: list[Tensor]) -> None:
        had_grad, saved = torch.is_grad_enabled(), dict[int, int]()
        outputs = _saving_until_read(fn, inputs, saved)
        own = saved.keys() - {x.untyped_storage().data_ptr() for x in inputs}
        self._saved_bytes = sum(saved[address] for address in own)
        if torch.is_grad_enabled() != had_grad:
            raise CannotCapture("it changes the grad mode")
        _require_own_memory(outputs, inputs)
        self.differentiable = [y.requires_grad for y in outputs]
        self._output_grads = [torch.zeros_like(y) for y in outputs if y.requires_grad]
        if any(self.differentiable):
            _gradients_of(outputs, inputs, self._output_grads)


def _saving_until_read(
    fn: Callable[..., Any], inputs: Sequence[Tensor], sizes: dict[int, int]
) -> Any:
    """Calls `fn`, so that the first backward pass frees each saved tensor once it has read it.

    Later backward passes read the same addresses, which a replay of the forward graph has refilled.
    `sizes` gets the bytes of each saved storage, by its address.
    """

    def keep(x: Tensor) -> list[Tensor]:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return [x.detach()]

    def hand_over(holder: list[Tensor]) -> Tensor:
        x = holder.pop()
        # A CUDA graph's pool keeps freed memory mapped. Freed host memory would be gone.
        holder.append(borrowed(x) if x.is_cuda else x)
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, hand_over):
        return fn(*inputs)


def _gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> list[Tensor | None]:
    roots, leaves = ([it for it in each if it.requires_grad] for each in (outputs, inputs))
    grads = torch.autograd.grad(roots, leaves, output_grads, retain_graph=True, allow_unused=True)
    # With other strides than its parameter's, autograd would copy a gradient once more.
    laid_out = (
        grad if grad is None else restride(grad, x.stride())
        for grad, x in zip(grads, leaves, strict=True)
    )
    return [next(laid_out) if x.requires_grad else None for x in inputs]


def _no_turn() -> _Turn | None:
    return None


def _require_own_memory(outputs: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    if not all(isinstance(y, Tensor) and y.is_cuda and _is_dense(y) for y in outputs):
        raise CannotCapture("it returns something other than dense tensors on the card")
    storages = [x.untyped_storage().data_ptr() for x in (*outputs, *inputs)]
    if any(storages.count(each) > 1 for each in storages[: len(outputs)]):
        raise CannotCapture("an output shares its memory, which a copy would not")


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and 0 not in x.squeeze().stride()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.graphs, ctx.turn = graphs, _Turn()
        graphs.turn = weakref.ref(ctx.turn)
        weights = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
        ctx.save_for_backward(*weights)
        ctx.addresses = [*map(Tensor.data_ptr, weights)]
        pairs = zip(outputs, graphs.differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, differentiable in pairs if not differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Reading them raises if a parameter has been changed since the forward pass.
        if [*map(Tensor.data_ptr, ctx.saved_tensors)] != ctx.addresses:
            raise RuntimeError(
                "A weight moved between the two passes of a step that runs as CUDA graphs. Remove "
                "cuda_graph from the plan."
            )
        if ctx.turn is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        gradients = ctx.graphs.backward(grads, retain := backward_keeps_graph())
        if not retain:
            ctx.turn = ctx.graphs = None
        return None, None, *gradients


class Graphed:
    """Calls `fn`, through CUDA graphs wherever that gives the same results.

    `weights` are the positions of the parameters and buffers among its inputs. `on_miss` is told
    why a call runs without a graph.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        weights: set[int],
        may_capture: Callable[[], bool],
        on_miss: Callable[[str], None],
    ) -> None:
        self._fn, self._weights = fn, weights
        self._may_capture, self._on_miss = may_capture, on_miss
        # These are by the addresses that they hold.
        self.graphs: dict[tuple[int, ...], _Graphs] = {}
        self._is_in_place: list[bool] = []  # This has an entry for each input.
        self.failure = ""  # This says why nothing can be captured.

    def __call__(self, *inputs: Any) -> Any:
        """Returns the function's outputs."""
        # A checkpoint wants the activations freed, and must see the same calls both times.
        if self.failure or is_recomputed() or torch.cuda.is_current_stream_capturing():
            return self._fn(*inputs)
        graphs = self.graphs.get(self._addresses(inputs)) or self._capture(inputs)
        if not graphs or graphs.turn():
            return self._fn(*inputs)
        outputs = graphs.forward(inputs)  # The GPU works while autograd records every parameter.
        return _Replay.apply(graphs, outputs, *inputs) if any(graphs.differentiable) else outputs

    def _addresses(self, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, compress(inputs, self._is_in_place)))

    def _capture(self, inputs: Sequence[Any]) -> _Graphs | None:
        if not self._may_capture() or len(self.graphs) >= _MAX_CAPTURES:
            self._on_miss(
                "a weight has moved" if self.graphs else "none was captured for this call"
            )
            return None
        grad_enabled = torch.is_grad_enabled()
        try:
            if not all(type(x) in (Tensor, torch.nn.Parameter) and _is_dense(x) for x in inputs):
                raise CannotCapture("it takes something other than dense tensors")
            # Autograd's own thread would have a workspace of cuBLAS's that `Card` does not keep.
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(grad_enabled),
                torch.autograd.set_multithreading_enabled(False),
            ):
                graphs = _Graphs(self._fn, inputs, self._weights)
            if self.graphs and graphs.is_in_place != self._is_in_place:
                raise CannotCapture("it writes to other tensors from call to call")
        except torch.AcceleratorError:
            raise
        # The call itself may still fit in memory, or work on the inputs that it was given.
        except (CannotCapture, RuntimeError) as error:
            self.failure = str(error) if isinstance(error, CannotCapture) else summarise(error)
            self._on_miss(self.failure)
            return None
        self._is_in_place = graphs.is_in_place
        return self.graphs.setdefault(self._addresses(inputs), graphs)
