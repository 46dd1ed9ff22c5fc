"""Captures calls under torch.profiler, and reads the saved trace back."""

import gzip
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from profiler.explain.ops.onednn import Primitive, read_primitives
from profiler.measure.environment import synchronise
from profiler.trace.categories import for_tensorboard
from profiler.trace.events import Trace
from profiler.trace.reader import read_trace
from profiler.workload.passes import Call

STEPS = 3
_ATTEMPTS = 3


def profiler_can_detach(device: torch.device) -> bool:
    """Whether the process is as fast after a capture as before it.

    CUPTI slows every later launch until it is torn down, which is safe from CUDA 12.6 on.
    """
    version = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    return device.type == "cpu" or version >= (12, 6)


def capture_whole(
    call: Call,
    device: torch.device,
    file: Path,
    steps: int,
    lead_in: Call,
    with_modules: bool = False,
) -> Trace:
    """Capture again while kernels seem to be missing. The last attempt stands in any case."""
    for _ in range(_ATTEMPTS):
        capture(call, device, file, steps, lead_in, with_modules)
        trace = read_trace(file)
        trace.uses_device = device.type == "cuda"
        if not trace.uses_device or _seems_whole(trace, steps):
            break
    return trace


def _seems_whole(trace: Trace, steps: int) -> bool:
    """A CUDA graph's kernels share one launch, so there a loss shows only as uneven steps."""
    counts = Counter(event.name for event in trace.events)
    even = all(count % steps == 0 for count in counts.values())
    return bool(counts) and even and not any(launch.lost for launch in trace.launches)


def capture(
    call: Call,
    device: torch.device,
    file: Path,
    steps: int,
    lead_in: Call,
    with_modules: bool = False,
) -> profile:
    """`lead_in` runs in the profiler's warm-up step, which is not recorded."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        os.environ["TEARDOWN_CUPTI"] = str(int(profiler_can_detach(device)))
    profiler = profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu],
        record_shapes=True,
        with_modules=with_modules,
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        on_trace_ready=lambda finished: _export(finished, file),
    )
    with ExitStack() as stack:
        with _inductor_hidden():
            stack.enter_context(profiler)
        for step in [lead_in, *[call] * steps]:
            step()
            synchronise(device)
            profiler.step()
    # The teardown runs on a thread, inside a later CUDA call. A capture that races it is empty.
    for _ in range(3 * on_gpu):
        time.sleep(0.02)
        synchronise(device)
    return profiler


@contextmanager
def _inductor_hidden() -> Iterator[None]:
    """The profiler asks whether torch has `_inductor`, and asking imports it, for seconds."""
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    lazy -= hidden
    try:
        yield
    finally:
        lazy |= hidden


def _export(profiler: profile, file: Path) -> None:
    """Exports under a bare name, since a trace records the path that it was written to."""
    with tempfile.TemporaryDirectory() as scratch:
        with chdir(scratch):
            profiler.export_chrome_trace(file.stem)
        with Path(scratch, file.stem).open("rb") as plain, gzip.open(file, "wb", 6) as packed:
            while lines := plain.readlines(1 << 20):
                packed.write(for_tensorboard(b"".join(lines)))


def onednn_primitives(call: Call, steps: int) -> list[Primitive]:
    """oneDNN names its primitives only in a log, which it writes to file descriptor 1."""
    if not torch.backends.mkldnn.is_available():
        return []
    with tempfile.TemporaryFile() as log:
        stdout = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                for _ in range(steps):
                    call()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return read_primitives(log.read().decode(errors="replace"), steps)
