"""The registry of rewrites. To add one, write its file and add the file's name to the list.

Each file's docstring says when the rewrite is exact. The files go whole into emitted files, so the
rules in `runtime/__init__.py` apply to them too.
"""

from importlib import import_module

from profiler.tuning.runtime.rewrite import CallRewrite, LayerRewrite

# The order matters. It is that of the prefixes, of candidates with equal priority, and of the
# call rewrites from the inside out.
_FILES = [
    "batch_norm",
    "precision",
    "banded",
    "depthwise",
    "pointwise",
    "fft",
    "matmul",
    "overlap_add",
    "subpixel",
    "bias",
    "space_to_depth",
    "dilation",
    "depth",
    "folding",
    "padding",
    "layout",
    "fused",
    "adjoint",
    "weight_gradient",
    "recipe",
    "inductor",
    "autotune",
    "cuda_graph",
]

_REWRITES = [
    value
    for module in (import_module(f"{__name__}.{file}") for file in _FILES)
    for value in vars(module).values()
    if isinstance(value, LayerRewrite | CallRewrite)
    and value.transform.__module__ == module.__name__
]
LAYER_REWRITES = [rewrite for rewrite in _REWRITES if isinstance(rewrite, LayerRewrite)]
CALL_REWRITES = [rewrite for rewrite in _REWRITES if isinstance(rewrite, CallRewrite)]
