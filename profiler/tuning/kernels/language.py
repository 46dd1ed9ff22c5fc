"""Imports Triton, which comes with torch's CUDA builds for Linux."""

from types import SimpleNamespace

try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:  # With these stand-ins the kernels can still be defined, though not launched.
    triton = SimpleNamespace(jit=lambda **options: lambda kernel: kernel)
    tl = SimpleNamespace(constexpr=None, tensor=None, tuple=None)
    HAS_TRITON = False
