"""Collects the primitives that oneDNN runs on a CPU."""

import os
import tempfile

import torch

from profiler.explain.ops.onednn import Primitive, read_primitives
from profiler.workload.passes import Call


def collect_primitives(call: Call, calls: int) -> list[Primitive]:
    """Reads oneDNN's verbose log of this many calls. It writes that to file descriptor 1."""
    if not torch.backends.mkldnn.is_available():
        return []
    with tempfile.TemporaryFile() as log:
        stdout = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                for _ in range(calls):
                    call()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return read_primitives(log.read().decode(errors="replace"), calls)
