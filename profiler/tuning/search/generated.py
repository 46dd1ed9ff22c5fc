"""Decides where generated kernels are tried, and compiles them side by side."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import torch

from profiler.tuning.kernels.card import runs_kernels
from profiler.tuning.kernels.compiling import compiling_in_workers
from profiler.tuning.kernels.general_launch import GeneralCall
from profiler.tuning.kernels.launch import KernelCall
from profiler.tuning.kernels.weight_gradient import GradientCall
from profiler.tuning.layer import Layer

SWITCH = "FUSEPROF_GENERATED_KERNELS"

_MAX_COMPILING_THREADS = 16


def tries_generated_kernels(device: torch.device) -> bool:
    """Returns whether this device can run the kernels, unless the user has switched them off."""
    # The interpreter is only of use to tests, which ask for it.
    default = "1" if device.type == "cuda" else "0"
    return os.environ.get(SWITCH, default) != "0" and runs_kernels(device)


def compile_side_by_side(layers: Iterable[Layer], limit_s: float) -> None:
    """Fills Triton's cache, which is by source, card and version, in the order of the layers.

    An error is dropped here, since the kernel's own try meets it again and reports it.
    """
    jobs = [
        partial(layer.compute.compile, layer.weight.dtype, layer.weight.device)
        for layer in layers
        if isinstance(layer.compute, KernelCall | GeneralCall | GradientCall)
        and layer.weight.is_cuda
    ]
    if not jobs:
        return
    threads = min(os.cpu_count() or 1, _MAX_COMPILING_THREADS)
    with compiling_in_workers(), ThreadPoolExecutor(threads) as pool:
        wait([*map(pool.submit, jobs)], limit_s)
        pool.shutdown(cancel_futures=True)
