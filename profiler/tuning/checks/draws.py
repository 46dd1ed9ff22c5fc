"""Gives a step in float64 the random numbers that the same step drew in its own dtype."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from profiler.torch_compat import TorchDispatchMode


class RandomDraws(TorchDispatchMode):
    """Records each random op's result while it is first entered, and repeats them from then on.

    Raises ValueError for an op that hides its numbers, as attention with dropout does.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        on_gpu = device.type == "cuda"
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[device.index or 0]] if on_gpu else []
        self._recorded: list[Any] = []
        self._left: deque[Any] | None = None

    def again(self) -> "RandomDraws":
        """Returns itself, ready to repeat the draws from the first."""
        self._left = deque(self._recorded)
        return self

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **(kwargs or {}))
        before, result = self._states(), func(*args, **(kwargs or {}))
        if all(map(torch.equal, before, self._states())):
            return result
        is_dropout = func is torch.ops.aten.native_dropout.default
        drawn = result[1] if is_dropout else result
        if self._left is None:
            self._recorded.append(drawn.clone() if isinstance(drawn, Tensor) else None)
            return result
        earlier = self._left.popleft() if self._left else None
        if earlier is None or not isinstance(drawn, Tensor) or earlier.shape != drawn.shape:
            raise ValueError("its random numbers cannot be repeated")
        drawn.copy_(earlier)
        return (args[0] * drawn / (1 - args[1]), drawn) if is_dropout else drawn

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]
