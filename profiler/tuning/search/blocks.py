"""Finds the block rewrites that suit a model, and the layers that it has under them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from profiler.tuning.plan import BlockName
from profiler.tuning.runtime.any_size_pass import AnySizeRegion
from profiler.tuning.runtime.blocks import BLOCK_REWRITES
from profiler.tuning.runtime.regions import Region
from profiler.tuning.search.layer_group import LayerGroup
from profiler.tuning.search.plan_search import Blocks


class WithBlocks(NamedTuple):
    """A model under some block rewrites. `groups` are all its layers then."""

    names: Blocks = ()
    groups: Sequence[LayerGroup] = ()
    replaced: Sequence[LayerGroup] = ()  # The block rewrites remove these original layers.

    @classmethod
    def of(
        cls, names: Blocks, groups: Sequence[LayerGroup], as_written: Sequence[LayerGroup]
    ) -> "WithBlocks":
        """A layer that the model has as it was written shares its tries with that one."""
        twins = {it.name: it for it in as_written}
        for group in groups:
            if twin := twins.get(group.name) or twins.get(_name_without_norm(group)):
                group.results = twin.results
            group.is_from_block = not twin
        kept = {id(it.results) for it in groups}
        return cls(names, groups, [it for it in as_written if id(it.results) not in kept])

    @property
    def new_groups(self) -> list[LayerGroup]:
        """The layers that the block rewrites make."""
        return [it for it in self.groups if it.is_from_block]


def _name_without_norm(group: LayerGroup) -> str:
    return str(replace(group.layer, feeds_norm=False))


def blocks_in(runs: Counter[Region] | Counter[AnySizeRegion]) -> Counter[BlockName]:
    """Counts each rewrite's blocks in these runs of Dynamo's graphs."""
    return sum((region.blocks for region in runs.elements()), Counter())


def suitable(names: Sequence[BlockName], compiles: bool, training: bool) -> Blocks:
    """Returns those of these block rewrites that could gain in such a plan."""
    return tuple(
        name
        for name, it in BLOCK_REWRITES.items()
        if name in names
        if (compiles or not it.needs_inductor) and (it.in_training if training else it.in_inference)
    )
