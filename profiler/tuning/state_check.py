"""Refuses a model whose earlier calls change its later outputs, since one graph has no memory.

There are two tests. The first calls the model after different histories, and compares the outputs.
The second catches state that would matter only much later, such as a step counter. It puts a
stand-in into each slot that keeps changing, and sees whether the model reads it.

A cache that is filled once, and a statistic that is only written, pass both.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from profiler.measure.accuracy import relative_error, tolerance_of
from profiler.torch_compat import map_tensors
from profiler.tuning.call_check import fresh_values
from profiler.tuning.python_state import PythonState, Slot
from profiler.workload.building import autocast_context, resident_tensors, seed, tensors_in
from profiler.workload.copying import copy_inputs
from profiler.workload.scenario import Workload

_OTHER_SCALE = 4  # Smaller and larger inputs move a running minimum or maximum.
# Two calls that follow different histories may differ by this many times as much as two that follow
# the same one, or by this share of the dtype's tolerance.
_NOISE_MARGIN, _TOLERANCE_SHARE = 4, 0.01
_MAX_NAMES = 3


def find_state(workload: Workload, tf32: bool) -> str | None:
    """Returns why the workload cannot be tuned, if it keeps state. Call this before any other call.

    The workload is left in the state that it was found in. Its own errors are raised.
    """
    with PythonState(workload.fn) as initial:
        return _StateCheck(workload, initial, tf32).run()


class _StateCheck:
    def __init__(self, workload: Workload, initial: PythonState, tf32: bool) -> None:
        self._workload, self._initial = workload, initial
        self._cards = {tensor.device for tensor in resident_tensors(workload) if tensor.is_cuda}
        self._first, self._second = self._call(), self._call()
        tensors = [*resident_tensors(workload), *self._first]
        dtypes = {workload.autocast or torch.float64, *(tensor.dtype for tensor in tensors)}
        self._tolerance = max(tolerance_of(dtype, tf32) for dtype in dtypes)

    def run(self) -> str | None:
        smaller, larger = (self._other_inputs(s) for s in (1 / _OTHER_SCALE, _OTHER_SCALE))
        self._initial.restore()
        self._call_and_discard(smaller)
        warm = PythonState(self._workload.fn)
        self._call_and_discard(larger)
        still_changing = [*warm.changes(), *warm.iterators]
        outputs_change = self._outputs_change(self._call())
        changed = self._initial.changes()

        if self._reads(still_changing):
            read = [slot for slot in still_changing if self._reads([slot])]
            return _keeps_state(read or still_changing)
        if not outputs_change:
            return None
        if changed:
            return _keeps_state(changed)
        return (
            "the same input gives different outputs from call to call, so it keeps state outside "
            "Python's objects, or it uses the time or random numbers"
        )

    def _outputs_change(self, after_others: list[Tensor]) -> bool:
        difference = _difference(after_others, self._second)
        # A first call may take a path of its own, such as filling a cache, and round differently.
        if not max(difference, _difference(self._first, self._second)) <= self._tolerance:
            return True
        if difference <= _TOLERANCE_SHARE * self._tolerance or not self._initial.changes():
            return False
        self._initial.restore()
        self._call()
        return difference > _NOISE_MARGIN * _difference(self._call(), self._second)

    def _reads(self, slots: Sequence[Slot]) -> bool:
        """Returns whether a call needs the value that one of these slots holds before it."""
        if not slots:
            return False
        with PythonState(self._workload.fn) as before:
            seed()
            expected = self._call()
            before.restore()
            try:
                for slot in slots:
                    slot.assign(_Unknown())
                seed()
                return not _difference(self._call(), expected) <= self._tolerance
            except torch.AcceleratorError:
                raise
            except Exception:
                return True

    def _call(self, inputs: Any = None) -> list[Tensor]:
        workload = self._workload
        inputs = copy_inputs(inputs or tuple(workload.inputs))
        # A graph keeps torch's random ops, so those are no state. Each call gets the same numbers.
        with (
            torch.random.fork_rng(self._cards),
            torch.jit.optimized_execution(False),
            autocast_context(workload),
        ):
            return [output.clone() for output in tensors_in(workload.fn(*inputs))]

    def _call_and_discard(self, inputs: Any) -> None:
        with suppress(AssertionError, ValueError):  # The model may refuse values in this range.
            self._call(inputs)

    def _other_inputs(self, scale: float) -> Any:
        def other(x: Tensor) -> Tensor:
            return fresh_values(x).mul_(scale) if x.is_floating_point() else fresh_values(x)

        with torch.random.fork_rng(self._cards):
            return map_tensors(other, tuple(self._workload.inputs))


class _Unknown:
    """A value that can be updated, but that raises an error if anything depends on it."""

    def _absorb(self, *_: object, **__: object) -> Self:
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("The model read its state.")

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    __call__ = __getitem__ = __setitem__ = _absorb
    __add__ = __radd__ = __sub__ = __rsub__ = _absorb
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _absorb
    __bool__ = __eq__ = __iter__ = __contains__ = _refuse


def _difference(a: list[Tensor], b: list[Tensor]) -> float:
    if [tensor.shape for tensor in a] != [tensor.shape for tensor in b]:
        return float("inf")
    pairs = ((x.nan_to_num(1, 2, 3), y.nan_to_num(1, 2, 3)) for x, y in zip(a, b, strict=True))
    return max((relative_error(x, y) for x, y in pairs), default=0)


def _keeps_state(slots: Sequence[Slot]) -> str:
    names = list(dict.fromkeys(slot.name for slot in slots))
    listed = ", ".join(names[:_MAX_NAMES]) + (" and more" if names[_MAX_NAMES:] else "")
    return f"it changes its own state ({listed}), and later calls depend on that"
