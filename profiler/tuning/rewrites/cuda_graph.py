"""A CUDA graph: exact where all the work is on one card, and none of it waits for the host."""

from functools import cache

import torch
from torch import Tensor

from profiler.tuning.runtime.applying import Run


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one will do, and cuBLAS keeps a workspace for each


def cuda_graph(run: Run, examples: list[Tensor]) -> Run:
    """Launch all the kernels at once. Inputs are copied in, and outputs out."""
    device, slots = examples[0].device, [x.clone() for x in examples]
    graph, stream = torch.cuda.CUDAGraph(), capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        run(*slots)  # libraries cannot choose plans or make handles during a capture
        with torch.cuda.graph(graph, stream=stream):
            outputs = run(*slots)

    def replay(*inputs: Tensor, weights: object = run) -> list[Tensor]:  # which must stay alive
        for slot, x in zip(slots, inputs, strict=True):
            slot.copy_(x)
        graph.replay()
        return [y.clone() for y in outputs]

    return replay
