"""cudnn.benchmark: exact for any call. It changes only which of cuDNN's kernels runs.

A shape's first call fixes its kernel for that thread, whatever the flag is later. On a thread of
its own the flag takes effect, and the caller's other convolutions keep their kernels.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from profiler.tuning.runtime.applying import Run

BENCHMARK_THREAD = ThreadPoolExecutor(1)


def cudnn_benchmark(run: Run, examples: list[Tensor]) -> Run:
    """Let cuDNN time its kernels and choose. It keeps its choices per thread, hence the thread."""
    device = examples[0].device

    def on_thread(stream: torch.cuda.Stream, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        torch.cuda.set_device(device)
        with torch.no_grad(), torch.cuda.stream(stream):
            return run(*inputs)

    def call(*inputs: Tensor) -> list[Tensor]:
        stream = torch.cuda.current_stream(device)
        return BENCHMARK_THREAD.submit(on_thread, stream, inputs).result()

    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        call(*examples)
    finally:
        torch.backends.cudnn.benchmark = before
    return call
