"""Tells which of a model's convolutions a search could not rewrite, and why."""

from collections import Counter
from collections.abc import Iterable, Sequence

from profiler.runs.tuning import UntunedLayer
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.regions import Region
from profiler.tuning.search.layer_group import LayerGroup
from profiler.tuning.sites import ConvolutionCall
from profiler.tuning.survey import Survey

_HIDDEN = "it has no batch or uneven padding, or it runs inside TorchScript or another op"
_OUTSIDE = "it runs outside the graphs that Dynamo made"
_UNTRIED = "the budget ended before it had a candidate"


def calls_outside(
    found: Survey, in_graphs: Sequence[LayerGroup]
) -> Counter[tuple[ConvolutionCall, Pass]]:
    """Counts the calls that are in none of these groups."""
    inside, outside = _counts(in_graphs), Counter[tuple[ConvolutionCall, Pass]]()
    for key, count in found.passes.items():
        name = found.sites[key[0]].layer.convolution_name
        outside[key], inside[name] = count - inside[name], max(inside[name] - count, 0)
    return +outside


def left_as_written(
    found: Survey,
    groups: Sequence[LayerGroup],
    in_graphs: Sequence[LayerGroup] | None,
    runs: Counter[Region],
) -> list[UntunedLayer]:
    """`in_graphs` are the groups that the winner can reach, if it goes through Dynamo.

    `runs` counts the runs of Dynamo's graphs in one call.
    """
    every, called = Counter(it.convolution_name for it in found.layers), Counter[str]()
    for (call, name), count in found.passes.items():
        called[found.sites[call].layer.convolution_name] += count * (name == Pass.OUTPUT)
    reached = called if in_graphs is None else _counts(in_graphs)
    # A graph that our pass cannot take still has its convolutions replaced one by one.
    for region in runs.elements() if in_graphs is not None else ():
        sites = (call.site() for call in region.intercepted_calls())
        reached.update(site.layer.convolution_name for site in sites if site)
    tried = {it.layer.convolution_name for it in groups if it.results}
    left = {
        _HIDDEN: every - (called | reached),
        _OUTSIDE: called - reached,
        _UNTRIED: Counter({name: count for name, count in reached.items() if name not in tried}),
    }
    return [
        UntunedLayer(layer=name, count=count, reason=reason)
        for reason, counts in left.items()
        for name, count in (+counts).items()
    ]


def _counts(groups: Iterable[LayerGroup]) -> Counter[str]:
    return Counter(group.layer.convolution_name for group in groups for _ in range(group.count))
