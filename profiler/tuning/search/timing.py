"""The quick timings that rank candidates."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import ceil

import torch

from profiler.tuning.runtime.autotuning import may_autotune, with_cudnn_benchmark
from profiler.tuning.runtime.capturing import card_for
from profiler.tuning.search.clock import Clock
from profiler.workload.passes import Call

MIN_GAIN = 1.03  # A smaller gain is not worth a rewrite.
HOPELESS = 2  # A candidate that is this many times slower than the best is not raced or autotuned.
LONG_CALL_S = 0.2  # One call this long is timed well enough by itself.

_BLOCK_S, _BLOCKS = 0.005, 4
# A short call is repeated in its graph, to dilute the graph's own launch.
_SHORT_CALL_S, _CALLS_PER_GRAPH = 50e-6, 8
_REPLAYS = (3, 16)  # A graph is replayed at least and at most this often.
# Processes that share a card get it for a millisecond or two each. Of several replays that are
# shorter than this, one is undisturbed, so they need no turn.
_UNDISTURBED_S = 5e-4


def quick_seconds(clock: Clock, call: Call, device: torch.device, name: Sequence[str]) -> float:
    """Times a warm call as the fastest of a few blocks, since noise only ever adds time."""
    with clock.turn():
        once = clock.seconds(call, 1, device, name)
        if once > LONG_CALL_S:
            return once
        return min(clock.seconds(call, ceil(_BLOCK_S / once), device, name) for _ in range(_BLOCKS))


class LayerTimer:
    """Times single layers. On a GPU it uses a CUDA graph, or host time would hide the kernels'."""

    def __init__(self, clock: Clock, device: torch.device) -> None:
        self._clock, self._device = clock, device
        self._graph: torch.cuda.CUDAGraph | None = None  # The next graph reuses its memory.

    def __call__(self, call: Call, name: Sequence[str], autotune: bool = False) -> float:
        """Returns the time of one call, in microseconds."""
        if self._device.type != "cuda":
            return 1e6 * quick_seconds(self._clock, call, self._device, name)
        if autotune and may_autotune(self._device):
            call = with_cudnn_benchmark(call, self._device)
        call()  # cuDNN chooses its plan in a first call.
        seconds = self._replay_seconds(call, 1, name)
        if seconds < _SHORT_CALL_S:
            seconds = self._replay_seconds(call, _CALLS_PER_GRAPH, name)
        return 1e6 * seconds

    def _replay_seconds(self, call: Call, repeats: int, name: Sequence[str]) -> float:
        with card_for(self._device).capturing(self._graph) as graph:
            for _ in range(repeats):
                call()
        self._graph, (least, most) = graph, _REPLAYS
        with torch.cuda.device(self._device):
            seconds = self._clock.replay_seconds(graph, 1, name)
            if seconds < LONG_CALL_S:
                count = min(max(ceil(2 * _BLOCK_S / seconds), least), most)
                with self._clock.turn() if seconds > _UNDISTURBED_S else nullcontext():
                    seconds = min(seconds, self._clock.replay_seconds(graph, count, name))
        return seconds / repeats
