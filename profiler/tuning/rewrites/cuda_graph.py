"""A CUDA graph is exact if all the work is on one card, and none of it waits for the host."""

from functools import cache
from threading import Lock

import torch
from torch import Tensor

from profiler.tuning.runtime.flattening import restride
from profiler.tuning.runtime.rewrite import FlatFunction, call_rewrite
from profiler.tuning.runtime.torch_private import own_cublas_workspace


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures share a stream, because the allocator caches memory for each stream."""
    return torch.cuda.Stream(device)


def on_one_card(tensors: list[Tensor]) -> bool:
    """Returns whether a CUDA graph could hold work on these tensors."""
    devices = {tensor.device for tensor in tensors if tensor.numel()}
    return len(devices) == 1 and devices.pop().type == "cuda"


@call_rewrite(applies=on_one_card, keeps_input_copies=True)
def cuda_graph(fn: FlatFunction, examples: list[Tensor]) -> FlatFunction:
    """Launches all the kernels at once. Each call copies its inputs in and its outputs out."""
    device, static_inputs = examples[0].device, [x.clone() for x in examples]
    graph, stream = torch.cuda.CUDAGraph(), capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        fn(*static_inputs)  # Libraries cannot choose plans or make handles during a capture.
        # In this mode, the caller's other threads may go on allocating memory.
        with own_cublas_workspace(), torch.cuda.graph(graph, None, stream, "thread_local"):
            static_outputs = fn(*static_inputs)

    lock, last_stream = Lock(), torch.cuda.current_stream(device)

    # The graph has only the addresses of the weights. `fn` owns them, and stays alive in here.
    def replay(*inputs: Tensor) -> list[Tensor]:
        nonlocal last_stream
        if torch.cuda.is_current_stream_capturing():  # One graph cannot replay inside another.
            return fn(*map(restride, inputs, (x.stride() for x in static_inputs)))
        with lock:  # All calls share the graph's buffers, so threads and streams take turns.
            if (current := torch.cuda.current_stream(device)) != last_stream:
                current.wait_stream(last_stream)
                last_stream = current
            for static_input, x in zip(static_inputs, inputs, strict=True):
                static_input.copy_(x)
            graph.replay()
            return [y.clone() for y in static_outputs]

    return replay
