"""Rewrites whose site is a block of several ops, in a graph from Dynamo or from `torch.export`.

Each replaces its blocks by torch's own ops, which Inductor can fuse. The convolutions that it makes
are then layers like any other.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from torch.fx import GraphModule, Node

from profiler.tuning.plan import BlockName
from profiler.tuning.runtime.blocks.block import BlockRewrite, Builder
from profiler.tuning.runtime.blocks.norms import channel_statistics
from profiler.tuning.runtime.blocks.residuals import activate_first
from profiler.tuning.runtime.blocks.rows import one_row_images
from profiler.tuning.runtime.blocks.scaling import fold_scale
from profiler.tuning.runtime.blocks.upsampling import fold_upsampling
from profiler.tuning.runtime.nodes import graphs_in

# They are applied in this order, since a later one may take what an earlier one makes.
BLOCK_REWRITES: dict[BlockName, BlockRewrite] = {
    "fold_upsampling": fold_upsampling,
    "fold_scale": fold_scale,
    "channel_statistics": channel_statistics,
    "activate_first": activate_first,
    "one_row_images": one_row_images,
}


def count_blocks(graph: GraphModule) -> Counter[BlockName]:
    """Counts the blocks that each rewrite would replace."""
    return Counter(name for name, it in BLOCK_REWRITES.items() for _ in _last_nodes(graph, it))


def replace_blocks(
    graph: GraphModule, names: Collection[BlockName], is_compiled_step: bool = False
) -> GraphModule:
    """Changes a graph in place, and returns it."""
    for rewrite in (it for name, it in BLOCK_REWRITES.items() if name in names):
        # The last block goes first, so that each still sees the original nodes of its inputs.
        for node in reversed([*_last_nodes(graph, rewrite)]):
            builder = Builder(node, is_compiled_step)
            builder.finish(rewrite.replace(node, builder))
    for part in graphs_in(graph):
        part.recompile()
    return graph


def _last_nodes(graph: GraphModule, rewrite: BlockRewrite) -> Iterator[Node]:
    nodes = (node for part in graphs_in(graph) for node in part.graph.nodes)
    return (node for node in nodes if node.op == "call_function" and rewrite.ends_block(node))
