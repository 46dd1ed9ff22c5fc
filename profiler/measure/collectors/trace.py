"""Records calls with torch.profiler, and reads the saved trace back."""

import errno
import gzip
import os
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity, profile, schedule

from profiler.measure.collectors.nvtx import nvtx_ranges
from profiler.measure.environment import synchronise
from profiler.torch_compat import (
    all_threads_config,
    can_tear_down_cupti,
    without_lazy_inductor_import,
)
from profiler.torch_compat.memory import quiet_allocator
from profiler.trace.categories import for_tensorboard
from profiler.trace.events import MemoryFacts, Trace
from profiler.trace.reader import read_trace
from profiler.trace.spans import MEMORY_KEY
from profiler.workload.passes import Call

TRACED_STEPS = 3
_MAX_ATTEMPTS = 3


def tracing_slows_process(device: torch.device) -> bool:
    """Returns whether launches stay slower after a trace, as they do until CUPTI is torn down."""
    return device.type == "cuda" and not can_tear_down_cupti()


def collect_trace(
    call: Call,
    device: torch.device,
    file: Path,
    steps: int,
    warmup: Call,
    with_modules: bool = False,
    memory: MemoryFacts | None = None,
) -> Trace:
    """Records a trace, and records it again while kernels seem to be missing from it.

    The last attempt is returned even if it is incomplete. Other threads are recorded only if one
    of them launches kernels, since torch then records no allocations.
    """

    def attempt(all_threads: bool) -> Trace:
        for _ in range(_MAX_ATTEMPTS):
            record_trace(call, device, file, steps, warmup, with_modules, memory, all_threads)
            trace = read_trace(file)
            trace.uses_device = device.type == "cuda"
            if not trace.uses_device or _seems_complete(trace, steps):
                break
        return trace

    trace = attempt(all_threads=False)
    return attempt(all_threads=True) if _has_other_threads() and misses_a_thread(trace) else trace


def misses_a_thread(trace: Trace) -> bool:
    """Returns whether a kernel was launched on a thread whose ops were not recorded."""
    recorded = {op.thread for op in trace.ops} | {step.thread for step in trace.steps}
    return any(it.launch and it.launch.thread not in recorded for it in trace.events)


def _seems_complete(trace: Trace, steps: int) -> bool:
    # A CUDA graph's kernels share one launch, so there a loss shows only as uneven steps.
    counts = Counter(event.name for event in trace.events)
    even = all(count % steps == 0 for count in counts.values())
    lost = trace.untimed or any(launch.lost for launch in trace.launches)
    return bool(counts) and even and not lost


def record_trace(
    call: Call,
    device: torch.device,
    file: Path,
    steps: int,
    warmup: Call,
    with_modules: bool = False,
    memory: MemoryFacts | None = None,
    all_threads: bool = False,
) -> profile:
    """Writes a gzipped trace of `steps` calls. `warmup` runs first, in a step that is not kept.

    With `memory`, the trace has those facts and the allocations.
    """
    # From torch 2.15, passing `with_modules` warns even when it is False.
    options: dict[str, Any] = {"with_modules": True} if with_modules else {}
    if all_threads:
        options["experimental_config"] = all_threads_config()
    profiler = new_profiler(
        device,
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        on_trace_ready=lambda finished: _export(finished, file, memory),
        profile_memory=memory is not None,
        **options,
    )
    with ExitStack() as stack:
        stack.enter_context(quiet_allocator())
        with without_lazy_inductor_import():
            stack.enter_context(profiler)
        stack.enter_context(nvtx_ranges())
        tear_down_at_stop(device)
        for step in [warmup, *[call] * steps]:
            step()
            synchronise(device)
            profiler.step()
    if device.type == "cuda":
        wait_for_cupti_teardown(device)
    return profiler


def new_profiler(device: torch.device, **options: Any) -> profile:
    """Returns a profiler that records shapes. Call `tear_down_at_stop` once it has started."""
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
        # If an earlier profiler left CUPTI attached, a teardown now would empty the new trace.
        os.environ["TEARDOWN_CUPTI"] = "0"
    return profile(activities=activities, record_shapes=True, **options)


def tear_down_at_stop(device: torch.device) -> None:
    """Makes the profiler that is running leave the process as fast as it found it."""
    if device.type == "cuda" and can_tear_down_cupti():
        os.environ["TEARDOWN_CUPTI"] = "1"


def _has_other_threads() -> bool:
    """Returns whether a thread of a pool, such as that of `cudnn_benchmark`, may launch kernels."""
    return any(not t.daemon and t is not threading.current_thread() for t in threading.enumerate())


def wait_for_cupti_teardown(device: torch.device) -> None:
    """The teardown runs on a thread, inside a later CUDA call. A trace that races it is empty."""
    for _ in range(3):
        time.sleep(0.02)
        synchronise(device)


def export_whole(profiler: profile, file: Path) -> None:
    """Exports a trace, or raises the OSError that stopped it and leaves nothing of it behind."""
    with suppress(RuntimeError):
        profiler.export_chrome_trace(str(file))
    if _ends_whole(file):
        return
    # Kineto does not say why a write failed, and an older one not even that it did. Writing a
    # little more to what it left brings the system's own error.
    remains = [file.with_name(f"{file.name}.tmp"), file]
    try:
        with max(remains, key=Path.exists).open("ab") as stream:
            stream.write(bytes(1 << 20))
    finally:
        for each in remains:
            each.unlink(missing_ok=True)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _export(profiler: profile, file: Path, memory: MemoryFacts | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with chdir(scratch):  # A trace records its own path, which should not name this machine's.
            export_whole(profiler, Path(file.stem))
        with Path(scratch, file.stem).open("rb") as plain, gzip.open(file, "wb", 6) as packed:
            if memory:  # The facts become the first key, after the document's opening brace.
                while (character := plain.read(1)).isspace():
                    pass
                packed.write(character + msgspec.json.encode({MEMORY_KEY: memory})[1:-1] + b",")
            while lines := plain.readlines(1 << 20):
                packed.write(for_tensorboard(b"".join(lines)))


def _ends_whole(exported: Path) -> bool:
    if not exported.exists():
        return False
    with exported.open("rb") as text:
        text.seek(max(0, exported.stat().st_size - 4096))
        tail = text.read()
    return b'"traceName"' in tail or tail.rstrip().endswith(b"\n}")
