"""Prepares the weights in one CUDA graph, in a call whose other sizes vary.

That work is the same at every size, and launching it op by op takes a fifth of a small call's host
time. The graph reads the weights where they are, so it still sees each change to them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from profiler.torch_compat import stream_if_current
from profiler.tuning.runtime.capturing import CannotCapture, card_for

_MAX_CAPTURES = 8  # Weights that keep moving are prepared without a graph.


class ReplayedWeights:
    """Returns what `prepare` does, in tensors that its next call on the same stream overwrites."""

    def __init__(self, prepare: Callable[..., Sequence[Tensor]]) -> None:
        self._prepare, self._captures_left = prepare, _MAX_CAPTURES
        # This has at most one entry, by the stream and the weights' addresses. Another stream's
        # replay could overwrite a tensor that a layer is still reading.
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]] = {}
        self._last_key: object = None

    def __call__(self, *weights: Tensor) -> Sequence[Tensor]:
        """Captures once the same weights have come twice in a row."""
        stream = stream_if_current(weights[0].get_device())
        if stream is None or torch.cuda.is_current_stream_capturing():
            return self._prepare(*weights)
        key = stream, *map(Tensor.data_ptr, weights)
        if not (found := self.graphs.get(key)) and key == self._last_key and self._captures_left:
            self._captures_left -= 1
            with suppress(CannotCapture), torch.inference_mode(False), torch.no_grad():
                with card_for(weights[0].device).capturing() as graph:
                    prepared = self._prepare(*weights)
                self.graphs = {key: (found := (graph, prepared))}
        self._last_key = key
        if not found:
            return self._prepare(*weights)
        found[0].replay()
        return found[1]
