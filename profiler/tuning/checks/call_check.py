"""Checks a whole tuned call: its outputs, its gradients, and what it writes to its tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error, smallest_normal, tolerance_of
from profiler.torch_compat import convolutions_allow_tf32, map_tensors, matmuls_allow_tf32
from profiler.tuning.checks.comparison import Comparison, Results, WrongResult
from profiler.tuning.checks.draws import RandomDraws
from profiler.tuning.checks.rescaling import fresh_values, rescaled_weights
from profiler.tuning.copies import copy_of_inputs, copy_of_model, modules_of
from profiler.tuning.snapshot import Snapshot, named_weights, settle
from profiler.workload.building import name_of_dtype, seed, tensors_in
from profiler.workload.passes import call_of, upstream_gradient
from profiler.workload.scenario import Workload

# If two inputs give outputs within this share of the tolerance, the input does not reach them.
_BLIND_SHARE = 0.1


class _Sample(NamedTuple):
    name: str
    inputs: Sequence[Any]
    weights: list[Tensor] | None  # None stands for the model's own.
    comparison: Comparison


class CallCheck:
    """Holds the example and fresh inputs, with their results in the first of `wider` that runs.

    `dtypes` are those that the call computes in. If no plan could be told from a wrong one,
    `why_blind` says why.
    """

    def __init__(
        self,
        workload: Workload,
        state: Snapshot,
        device: torch.device,
        dtypes: Iterable[torch.dtype],
        wider: Sequence[torch.dtype],
        has_live_weights: bool = True,
    ) -> None:
        self._workload, self._state, self._device = workload, state, device
        self._samples, self.notes = list[_Sample](), list[str]()
        tensors = [*tensors_in(workload.inputs), *named_weights(workload.fn).values()]
        dtypes = {*dtypes, workload.autocast or torch.float64, *(x.dtype for x in tensors)}
        narrowest = min(dtype.itemsize for dtype in dtypes if dtype.is_floating_point)
        self._wider = [dtype for dtype in wider if dtype.itemsize > narrowest]
        tf32 = device.type == "cuda" and (convolutions_allow_tf32() or matmuls_allow_tf32())
        self._tolerance = max(tolerance_of(dtype, tf32) for dtype in dtypes)
        self._smallest, self.why_blind = smallest_normal(dtypes), ""
        example = self._add("the example", workload.inputs)
        fresh_inputs = map_tensors(fresh_values, tuple(workload.inputs))
        try:
            fresh = self._add("fresh inputs", fresh_inputs)
        except (ValueError, IndexError, AssertionError, torch.linalg.LinAlgError):
            fresh_inputs, fresh = tuple(workload.inputs), {}  # The model checks its inputs.
        if self._ignores_its_input(example, fresh):
            if has_live_weights:
                self._add_rescaled(fresh_inputs)
            else:
                self.notes.append("The output underflows or ignores the input.")
        if not any(sample.comparison.can_fail for sample in self._samples):
            self.why_blind = "its results are not finite, are mostly rounding error, or are none"
        elif not self._repeats():
            self.why_blind = "two calls from the same state and seed give different results"
        elif unchecked := self._samples[0].comparison.unchecked:
            self.notes.append(
                f"In {unchecked} gradients, the original itself is mostly rounding error. Only "
                "their sizes are checked, and the single passes that make them."
            )
        if self.why_blind:
            self._samples.clear()

    @property
    def reference_name(self) -> str:
        """What the results are compared with, such as "float64"."""
        is_wider = self._wider and all(it.comparison.has_wider_reference for it in self._samples)
        return name_of_dtype(self._wider[0]) if is_wider else "original"

    def error(self, tuned: Callable[..., Any]) -> float | None:
        """Returns the relative error, or raises `WrongResult`. A blind check returns None."""
        # All the calls come first, since a later one must not overwrite an earlier one's results.
        found = [self._results(tuned, it.inputs, it.weights) for it in self._samples]
        errors = []
        for sample, results in zip(self._samples, found, strict=True):
            try:
                errors.append(sample.comparison.error(results))
            except WrongResult as wrong:
                raise WrongResult(f"{wrong}, on {sample.name}") from None
        return max(errors, default=None)

    def repeats_exactly(self, tuned: Callable[..., Any]) -> bool:
        """Returns whether two calls from the same state give the same bits."""
        first, second = (self._results(tuned, self._workload.inputs) for _ in range(2))
        return all(torch.equal(first[name], second[name]) for name in first)

    def _repeats(self) -> bool:
        sample = self._samples[0]
        try:
            sample.comparison.error(self._results(self._workload.fn, sample.inputs, sample.weights))
        except WrongResult:
            return False
        return True

    def _add(
        self, name: str, inputs: Sequence[Any], weights: list[Tensor] | None = None
    ) -> Results:
        """Adds a sample unless its results are not finite, and returns the original's outputs."""
        draws, is_step = RandomDraws(self._device), bool(self._workload.pass_)
        original = self._results(self._workload.fn, inputs, weights, draws if self._wider else None)
        if any(x.isnan().any() or (is_step and x.isinf().any()) for x in original.values()):
            return {}
        reference = self._reference(inputs, weights, draws, original)
        comparison = Comparison(original, reference, self._tolerance, self._smallest, is_step)
        self._samples.append(_Sample(name, inputs, weights, comparison))
        if self._device.type == "cuda":  # The reference took far more memory than a call does.
            torch.cuda.empty_cache()
        return {key: x for key, x in original.items() if key.startswith("output")}

    def _ignores_its_input(self, example: Results, fresh: Results) -> bool:
        pairs = [(y, example[key]) for key, y in fresh.items() if key in example and y.numel()]
        if not pairs or any(a.shape != b.shape for a, b in pairs):
            return False
        floats = [y.double() for y, _ in pairs if y.is_floating_point()]
        underflows = any(y.square().mean().sqrt() < self._smallest for y in floats)
        change = max(relative_error(a, b, self._smallest) for a, b in pairs)
        return underflows or change <= _BLIND_SHARE * self._tolerance

    def _add_rescaled(self, inputs: Sequence[Any]) -> None:
        forward = replace(self._workload, inputs=copy_of_inputs(inputs), pass_=None)
        weights = rescaled_weights(forward.fn, self._state, call_of(forward.fn, forward))
        if weights and self._add("rescaled weights", inputs, weights):
            remedy = "each plan is also checked with rescaled weights"
        else:
            remedy = "only the checks of single layers say anything"
        self.notes.append(f"The output underflows or ignores the input, so {remedy}.")

    def _reference(
        self,
        inputs: Sequence[Any],
        weights: list[Tensor] | None,
        draws: RandomDraws,
        original: Results,
    ) -> Results:
        while self._wider:
            try:
                self._state.restore(weights)
                fn = copy_of_model(self._workload.fn)
                self._state.restore()
                if fn is self._workload.fn and self._state.tensors:
                    raise ValueError("a function's weights cannot be converted")
                for module in modules_of(fn):
                    torch.nn.Module.to(module, self._wider[0])  # A library's own `to` may complain.
                wide = map_tensors(self._widened, tuple(inputs))
                workload = replace(self._workload, inputs=copy_of_inputs(wide), autocast=None)
                results = _run(fn, fn, workload, draws.again())
                if all(
                    key in results and results[key].shape == x.shape for key, x in original.items()
                ):
                    # Float32 holds a reference well enough for any narrower dtype, in less memory.
                    return {
                        key: results[key].float() if x.itemsize == 2 else results[key]
                        for key, x in original.items()
                    }
            except torch.AcceleratorError:
                raise
            except Exception:  # It may lack a kernel in that dtype, or the memory.
                pass
            del self._wider[0]
        return original

    def _widened(self, x: Tensor) -> Tensor:
        wide = x.detach().to(self._wider[0]) if x.is_floating_point() else x
        return wide.requires_grad_(x.requires_grad)

    def _results(
        self,
        tuned: Callable[..., Any],
        inputs: Sequence[Any],
        weights: list[Tensor] | None = None,
        context: AbstractContextManager[object] | None = None,
    ) -> Results:
        self._state.restore(weights)
        try:
            return _run(
                self._workload.fn,
                tuned,
                replace(self._workload, inputs=copy_of_inputs(inputs)),
                context,
            )
        finally:
            self._state.restore()


def wider_dtypes(dtypes: Iterable[torch.dtype]) -> list[torch.dtype]:
    """Returns the next wider dtype. Only that shows how much of a difference is mere rounding."""
    return [torch.float32 if any(it.itemsize == 2 for it in dtypes) else torch.float64]


def settle_model(example: Workload, first_call: Callable[[], object]) -> None:
    """Makes the model's first call, and undoes its changes unless they are one-time setup."""
    other = replace(example, inputs=map_tensors(fresh_values, tuple(example.inputs)), pass_=None)

    def other_call() -> list[Tensor]:
        inputs = copy_of_inputs(other.inputs)
        return [*_run(other.fn, other.fn, replace(other, inputs=inputs), None).values()]

    settle(example.fn, first_call, other_call)


def _run(
    fn: Any, call: Any, workload: Workload, context: AbstractContextManager[object] | None
) -> Results:
    """Makes one seeded call, and names each tensor that it gives or could change."""
    inputs = {f"input {index}": x for index, x in enumerate(tensors_in(workload.inputs))}
    leaves, before = {**inputs, **named_weights(fn)}, _buffers(fn)
    seed()
    with context or nullcontext():
        outputs = _tensors_returned(call_of(call, replace(workload, pass_=None))(), set())
        if workload.pass_:
            roots = [y for y in outputs if y.requires_grad]
            torch.autograd.backward(roots, [*map(upstream_gradient, roots)])
    results = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
    for name, leaf in leaves.items():
        if workload.pass_ and leaf.is_leaf and leaf.grad is not None:
            results[f"the gradient of {name}"], leaf.grad = leaf.grad.to_dense(), None
    for name, buffer in _buffers(fn).items():
        if name in before and buffer.shape == before[name].shape:
            changed = (buffer != before[name]) & ~before[name].isnan()
            if workload.pass_ or changed.any():
                results[f"the change of {name}"] = (buffer - before[name]).where(changed, 0)
    # An output may be one of the model's own tensors, which are about to be restored.
    own = {x.data_ptr() for x in leaves.values() if x.layout == torch.strided}
    return {key: x.clone() if x.data_ptr() in own else x for key, x in results.items()}


def _buffers(fn: Any) -> Results:
    return {
        f"{name}{'*' * index}": x.detach().to(
            torch.promote_types(x.dtype, torch.float64), copy=True
        )
        for index, module in enumerate(modules_of(fn))
        for name, x in module.named_buffers()
        if x.layout == torch.strided
    }


def _tensors_returned(value: Any, seen: set[int]) -> list[Tensor]:
    """Lists the tensors and the numbers in containers, and in objects such as a cache."""
    if isinstance(value, Tensor):
        return [value if value.layout == torch.strided else value.to_dense()]
    if isinstance(value, float):
        return [torch.tensor(value, dtype=torch.float64)]
    if id(value) in seen or callable(value):
        return []
    seen.add(id(value))
    if isinstance(value, Mapping):
        items = [*value.values()]
    elif isinstance(value, tuple | list):
        items = [*value]
    else:
        items = tensors_in(value) or [*getattr(value, "__dict__", {}).values()]
    return [tensor for item in items for tensor in _tensors_returned(item, seen)]
