"""Makes NVTX ranges show in a trace. Torch's profiler leaves them out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from profiler.torch_compat.memory import nvtx_library


@contextmanager
def nvtx_ranges() -> Iterator[None]:
    """Gives each range that this thread pushes with `torch.cuda.nvtx` a `record_function` too."""
    library, thread_id = nvtx_library(), threading.get_ident()
    plain_push, plain_pop = library.rangePushA, library.rangePop
    marks: list[Any] = []

    def push(name: str) -> Any:
        depth = plain_push(name)
        if threading.get_ident() == thread_id:
            marks.append(torch.profiler.record_function(name).__enter__())
        return depth

    def pop() -> Any:
        if marks and threading.get_ident() == thread_id:
            marks.pop().__exit__(None, None, None)
        return plain_pop()

    library.rangePushA, library.rangePop = push, pop
    try:
        yield
    finally:
        library.rangePushA, library.rangePop = plain_push, plain_pop
        while marks and threading.get_ident() == thread_id:
            marks.pop().__exit__(None, None, None)
