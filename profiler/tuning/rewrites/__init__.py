"""The registry of rewrites. To add one, write its file and add the file's name to the list.

Each file's docstring says when the rewrite is exact. A plan names a rewrite by its function's name,
and holds its arguments, so neither may change once it has been released.
"""

from importlib import import_module

from profiler.tuning.rewrite import LayerRewrite

# The order matters. It is that of the prefixes, and of candidates with equal priority.
_FILES = [
    "batch_norm",
    "precision",
    "banded",
    "depthwise",
    "pointwise",
    "general",
    "neighbours",
    "statistics",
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
    "groups",
    "layout",
    "fused",
    "adjoint",
    "weight_gradient",
]

REWRITES = {
    value.name: value
    for module in (import_module(f"{__name__}.{file}") for file in _FILES)
    for value in vars(module).values()
    if isinstance(value, LayerRewrite) and value.transform.__module__ == module.__name__
}
