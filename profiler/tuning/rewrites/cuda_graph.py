"""A CUDA graph is exact if all the work is on one card, and none of it waits for the host."""

from functools import cache

import torch
from torch import Tensor

from profiler.tuning.runtime.rewrite import FlatFunction, call_rewrite


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures share a stream, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _on_one_card(tensors: list[Tensor]) -> bool:
    devices = {tensor.device for tensor in tensors if tensor.numel()}
    return len(devices) == 1 and devices.pop().type == "cuda"


@call_rewrite(applies=_on_one_card, keeps_input_copies=True)
def cuda_graph(fn: FlatFunction, examples: list[Tensor]) -> FlatFunction:
    """Launches all the kernels at once. Each call copies its inputs in and its outputs out."""
    device, static_inputs = examples[0].device, [x.clone() for x in examples]
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        fn(*static_inputs)  # Libraries cannot choose plans or make handles during a capture.
        with torch.cuda.graph(graph, stream=stream):
            static_outputs = fn(*static_inputs)

    # The graph has only the addresses of the weights. `fn` owns them, so it must stay alive.
    def replay(*inputs: Tensor, keep_alive: object = fn) -> list[Tensor]:
        for static_input, x in zip(static_inputs, inputs, strict=True):
            static_input.copy_(x)
        graph.replay()
        return [y.clone() for y in static_outputs]

    return replay
