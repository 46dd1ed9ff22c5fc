"""The general and the rolling kernel can sum their outputs for a norm, which saves reading them.

That is exact where each of the layer's output channels is one of the model's.
"""

from dataclasses import replace

from profiler.tuning.kernels.general_launch import GeneralCall
from profiler.tuning.kernels.general_setup import with_constants
from profiler.tuning.kernels.launch import require_kernel_sizes
from profiler.tuning.kernels.rolling import is_rolling, with_sums_of_strips
from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import layer_rewrite, require
from profiler.tuning.rewrites.depth import moves_depth_to_batch
from profiler.tuning.rewrites.layout import changes_only_layout


@layer_rewrite(generated=True)
def fuse_statistics(layer: Layer) -> Layer:
    """Has the kernel also store the sums that the norm after the layer needs."""
    require(layer.feeds_norm, "a norm after it")
    keeps_channels = (
        changes_only_layout(it) or moves_depth_to_batch(it) for it in layer.output_transforms
    )
    require(all(keeps_channels), "a layer with its own channels")
    require_kernel_sizes(layer)
    layer = replace(layer, feeds_norm=False, has_sums=True)
    if isinstance(layer.compute, GeneralCall):
        return with_constants(layer, {})
    require(is_rolling(layer) and layer.groups == 1, "the general or the rolling kernel")
    return with_sums_of_strips(layer)
