"""The quick timings that rank candidates."""

from collections.abc import Sequence
from math import ceil

import torch

from profiler.tuning.runtime.autotuning import may_autotune, with_cudnn_benchmark
from profiler.tuning.runtime.capturing import card_for
from profiler.tuning.search.clock import Clock
from profiler.workload.passes import Call

MIN_GAIN = 1.03  # A smaller gain is not worth a rewrite.
LONG_CALL_S = 0.2  # One call this long is timed well enough by itself.

_BLOCK_S, _GRAPH_BLOCK_S, _BLOCKS = 0.005, 0.001, 4
_CALLS_PER_GRAPH = 10  # A short call is repeated in its graph, to dilute the graph's own launch.


def quick_seconds(
    clock: Clock, call: Call, device: torch.device, name: Sequence[str], block_s: float = _BLOCK_S
) -> float:
    """Times a warm call as the fastest of a few blocks, since noise only ever adds time."""
    with clock.turn():
        once = clock.seconds(call, 1, device, name)
        if once > LONG_CALL_S:
            return once
        return min(clock.seconds(call, ceil(block_s / once), device, name) for _ in range(_BLOCKS))


def layer_seconds(
    clock: Clock, call: Call, device: torch.device, name: Sequence[str], autotune: bool = False
) -> float:
    """Times one layer. On a GPU this uses a CUDA graph, or host time would hide the kernels'."""
    if device.type != "cuda":
        return quick_seconds(clock, call, device, name)
    call()  # cuDNN chooses its plan in a first call.
    if (once := clock.seconds(call, 1, device, name)) > LONG_CALL_S:
        return once  # Letting cuDNN time its kernels on such a layer could take minutes.
    if autotune and may_autotune(device):
        call = with_cudnn_benchmark(call, device)
        call()
    repeats = _CALLS_PER_GRAPH if once < _GRAPH_BLOCK_S else 1
    with card_for(device).capturing() as graph:
        for _ in range(repeats):
            call()
    return quick_seconds(clock, graph.replay, device, name, _GRAPH_BLOCK_S) / repeats
