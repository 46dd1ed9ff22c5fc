"""Compiles our kernels in Inductor's worker processes, which use many cores.

Much of Triton's compiler holds the GIL, so threads alone keep only a few cores busy.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

from profiler.torch_compat.inductor import compile_workers
from profiler.tuning.kernels.language import triton


class _Toolchain(NamedTuple):
    """How this process compiles. Inductor may have given its workers another assembler."""

    target: Any
    ptxas: str
    version: str  # This is part of each kernel's key in the cache.
    cache_folder: str

    @classmethod
    def current(cls) -> "_Toolchain":
        target = triton.runtime.driver.active.get_current_target()
        version = triton.compiler.make_backend(target).hash()
        return cls(target, triton.knobs.nvidia.ptxas.path, version, triton.knobs.cache.dir)


@contextmanager
def compiling_in_workers() -> Iterator[None]:
    """In this block, a thread that compiles one of our kernels lets a worker fill the cache first.

    Triton then finds the kernel there. If no worker is ready, or one fails, it compiles as usual.
    """
    hooks = triton.knobs.runtime
    earlier = hooks.jit_cache_hook

    def before_compiling(**call: Any) -> Any:
        kernel, details = call["fn"], call["compile"]
        if kernel.module.startswith(f"{__package__}.") and (workers := compile_workers()):
            source = details["signature"], details["constants"], details["configs"][0]
            options = json.loads(details["specialization_data"])["options"]
            job = kernel.module, kernel.name, source, options, _Toolchain.current()
            with suppress(Exception):
                workers.submit(_fill_cache, *job).result()
        return earlier(**call) if earlier else None

    hooks.jit_cache_hook = before_compiling
    try:
        yield
    finally:
        hooks.jit_cache_hook = earlier


def _fill_cache(
    module: str, name: str, source: tuple[Any, ...], options: dict[str, Any], tools: _Toolchain
) -> None:
    """Compiles a kernel in a worker, which needs no card for that."""
    kernel, knobs = getattr(import_module(module), name), triton.knobs
    options = {key: tuple(it) if isinstance(it, list) else it for key, it in options.items()}
    backend = type(triton.compiler.make_backend(tools.target))
    # Triton caches the version of the worker's own ptxas, so the key needs ours patched in.
    with (
        knobs.cache.scope(),
        knobs.nvidia.scope(),
        patch.object(backend, "hash", lambda _: tools.version),
    ):
        knobs.cache.dir, knobs.nvidia.ptxas = tools.cache_folder, tools.ptxas
        triton.compile(triton.compiler.ASTSource(kernel, *source), tools.target, options)
