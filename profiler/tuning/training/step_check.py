"""Checks a whole step: its outputs, every gradient, and what it does to each buffer."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from profiler.measure.accuracy import MAX_TOLERANCE, ROUNDING_MARGIN, relative_error
from profiler.torch_compat import map_tensors
from profiler.tuning.call_check import fresh_values
from profiler.tuning.python_state import PythonState
from profiler.tuning.search_log import WrongResult
from profiler.tuning.training.draws import RandomDraws
from profiler.tuning.training.steps import TrainingStep
from profiler.workload.building import in_dtype, name_of_dtype, seed
from profiler.workload.copying import copy_module
from profiler.workload.scenario import Skip, Workload

Results = dict[str, Tensor]

# If the original's error is this many times a gradient's size, that gradient is really zero. A bias
# before a batch norm has one.
_ALL_ROUNDING = 10


class _Sample(NamedTuple):
    name: str
    step: TrainingStep
    kinds: dict[str, tuple[torch.Size, torch.dtype]]
    output_strides: list[tuple[int, ...]]
    reference: Results
    tolerances: dict[str, float]
    noise_limits: dict[str, float]  # These are for the norms of tensors that are really zero.


class StepCheck:
    """Holds two sets of inputs, and their right results in the first of `dtypes` that can run.

    A deep model magnifies rounding, most of all in its gradients. So each tensor may be a few times
    as far from the reference as the original's is. With no reference, it must match the original's.
    """

    def __init__(
        self,
        step: TrainingStep,
        device: torch.device,
        tolerance: float,
        smallest: float,
        dtypes: list[torch.dtype],
    ) -> None:
        self.tolerance, self._smallest, self._device = tolerance, smallest, device
        self._state, self._dtypes = PythonState(step.workload.fn), dtypes

        def fresh(x: Tensor) -> Tensor:
            return fresh_values(x.detach()).requires_grad_(x.requires_grad)

        inputs = map_tensors(fresh, tuple(step.workload.inputs))
        other = TrainingStep(dataclasses.replace(step.workload, inputs=inputs))
        samples = [self._sample("the example", step), self._sample("fresh inputs", other)]
        self._samples = [*filter(None, samples)]
        self.restore()
        if not self._samples:
            raise Skip("its output or a gradient is not finite, so nothing can be checked")

    @property
    def reference_name(self) -> str:
        """What the results are compared with, such as "float64"."""
        return name_of_dtype(self._dtypes[0]) if self._dtypes else "original"

    @property
    def loose(self) -> tuple[int, int]:
        """How many tensors the original's own rounding leaves poorly checked, and of how many."""
        tolerances = self._samples[0].tolerances.values()
        return sum(it > ROUNDING_MARGIN * MAX_TOLERANCE for it in tolerances), len(tolerances)

    @property
    def widest_tolerance(self) -> float:
        """No tensor's error may be larger than this."""
        return max(self.tolerance, *(it for s in self._samples for it in s.tolerances.values()))

    def restore(self) -> None:
        """Undoes what steps have done to the model's buffers and other state."""
        with torch.no_grad():
            self._state.restore()

    def error(self, tuned: Callable[..., Any]) -> float:
        """Returns the median relative error, or raises `WrongResult` if any is not acceptable."""
        # All the steps come first, since a later one must not overwrite an earlier one's results.
        found = [self._results(sample.step, tuned) for sample in self._samples]
        self.restore()
        errors = []
        for sample, results in zip(self._samples, found, strict=True):
            if _kinds(results) != sample.kinds or _output_strides(results) != sample.output_strides:
                raise WrongResult("its results have other shapes, types or layouts")
            for name, allowed in (sample.tolerances | sample.noise_limits).items():
                if name in sample.noise_limits:
                    error = _norm(results[name])
                else:
                    error = relative_error(results[name], sample.reference[name], self._smallest)
                    errors += [error] if sample.reference[name].any() else []
                if not error <= allowed:
                    raise WrongResult(
                        f"error {error:.2g} in {name} on {sample.name}, tolerance {allowed:.2g}"
                    )
        return float(torch.tensor(errors or [0]).median())

    def repeats_exactly(self, tuned: Callable[..., Any]) -> bool:
        """Returns whether two steps from the same state give the same bits."""
        first, second = (self._results(self._samples[0].step, tuned) for _ in range(2))
        self.restore()
        return all(torch.equal(first[name], second[name]) for name in first)

    def _sample(self, name: str, step: TrainingStep) -> _Sample | None:
        draws = RandomDraws(self._device)
        original = self._results(step, step.workload.fn, draws)
        if not all(each.isfinite().all() for each in original.values()):
            return None
        reference, tolerances, limits = self._reference(step.workload, draws, original), {}, {}
        sizes = {key: _norm(each) for key, each in original.items() if "gradient" in key}
        negligible = self.tolerance * max(sizes.values(), default=0)
        for key, truth in reference.items():
            own_error = relative_error(original[key], truth, self._smallest)
            # With no better reference, only its size can say that a gradient is really zero.
            is_tiny = reference is original and _ALL_ROUNDING * sizes.get(key, inf) < negligible
            if own_error > _ALL_ROUNDING or is_tiny:
                limits[key] = max(_ALL_ROUNDING * _norm(original[key]), negligible * (key in sizes))
            else:
                tolerances[key] = max(ROUNDING_MARGIN * own_error, self.tolerance)
        strides = _output_strides(original)
        if self._device.type == "cuda":  # The reference took far more memory than a step does.
            torch.cuda.empty_cache()
        return _Sample(name, step, _kinds(original), strides, reference, tolerances, limits)

    def _reference(self, workload: Workload, draws: RandomDraws, original: Results) -> Results:
        while self._dtypes:
            try:
                self.restore()
                is_module = isinstance(workload.fn, torch.nn.Module)
                fn = copy_module(workload.fn) if is_module else workload.fn
                wide = in_dtype(dataclasses.replace(workload, fn=fn), self._dtypes[0])
                with PythonState(fn):
                    step = TrainingStep(wide)
                results = self._results(step, fn, draws.again())
                if results.keys() == original.keys():
                    # Float32 holds a reference well enough for any narrower dtype, in less memory.
                    return {
                        key: truth.float() if original[key].itemsize == 2 else truth
                        for key, truth in results.items()
                    }
            except torch.AcceleratorError:
                raise
            except Exception:  # It may lack a kernel in that dtype, or the memory.
                pass
            self._dtypes = self._dtypes[1:]
        return original

    def _results(
        self,
        step: TrainingStep,
        fn: Callable[..., Any],
        context: AbstractContextManager[object] | None = None,
    ) -> Results:
        self.restore()
        seed()
        before = _buffers(step.workload.fn)
        with context or nullcontext():
            # A graph that is first compiled for a retained pass can serve any later one.
            outputs, gradients = step.run(fn, retain=True)
        results = {f"output {index}": y for index, y in enumerate(outputs)}
        for name, gradient in zip(step.leaves, gradients, strict=True):
            if gradient is not None:
                results[f"the gradient of {name}"] = gradient.to_dense()
        for name, buffer in _buffers(step.workload.fn).items():
            if name in before and buffer.shape == before[name].shape:
                change = (buffer - before[name]).where(buffer != before[name], 0)
                results[f"the change of {name}"] = change
        return results


def _buffers(fn: object) -> Results:
    named = fn.named_buffers() if isinstance(fn, torch.nn.Module) else ()
    return {name: each.detach().to(torch.float64, copy=True) for name, each in named}


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x if x.is_complex() else x.float()))


def _kinds(results: Results) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in results.items()}


def _output_strides(results: Results) -> list[tuple[int, ...]]:
    """A size of 1 has any stride."""
    outputs = (each for name, each in results.items() if name.startswith("output"))
    return [y.squeeze().stride() for y in outputs]
