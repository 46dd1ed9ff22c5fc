"""The order in which a search tries things, for inference and for a training step."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from profiler.errors import summarise
from profiler.tuning.rewrite import Pass, is_generated, step_names
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.training_pass import call_in_compiled_step
from profiler.tuning.search.blocks import WithBlocks, blocks_in, suitable
from profiler.tuning.search.coverage import calls_outside
from profiler.tuning.search.layer_group import (
    LayerGroup,
    groups_of_calls,
    groups_of_matches,
)
from profiler.tuning.search.plan_search import RECIPE, Blocks, Entry
from profiler.tuning.search.proposals import CompilerCosts, propose_plans
from profiler.tuning.search.timing import LayerTimer
from profiler.tuning.search.tries import CLEAR_GAIN, COMPILED, Tries, may_compile, saved_us
from profiler.tuning.sites import ConvolutionCall
from profiler.tuning.survey import Survey

_MIN_TRACE_S = 6  # With less time left, the model is not traced.
_FEW_LAYERS = 3
_MIN_SAVING_TO_COMPILE = 0.02  # A second compile must promise this share of the recipe's step.


def search_inference(tries: Tries, found: Survey, may_trace: bool) -> None:
    """Tries the layers in Dynamo's graphs and those outside, and then plans of each kind."""
    in_graphs = _trace(tries) if may_trace else None
    alone = groups_of_calls(calls_outside(found, in_graphs or []), "{layer}")
    compiles = may_trace and may_compile(tries.log, tries.record) and in_graphs is not None
    groups = [*(in_graphs or []), *alone]
    is_small = len(groups) <= _FEW_LAYERS
    blocks = WithBlocks() if in_graphs is None else _trace_blocks(tries, in_graphs, compiles)
    wants_uncompiled = is_small or alone or not compiles
    if wants_uncompiled:  # That plan runs every original layer, so each is searched in full now.
        blocks = blocks._replace(replaced=())
    every = [*groups, *blocks.new_groups]
    tries.search_layers(every, compiles, is_last=not is_small, brief=blocks.replaced)
    if wants_uncompiled:
        tries.try_uncompiled(groups)
    if in_graphs is None:
        return
    if compiles:
        _try_compiled_graphs(tries, in_graphs, blocks, is_small)
    without = next(iter(propose_plans(in_graphs, with_kernels=False).values()))
    if is_small or not any("inductor" in it.result.rewrites for it in tries.plans.entries):
        if names := suitable(blocks.names, compiles=False, training=False):
            choices = next(iter(propose_plans(blocks.groups).values()))
            name, sites = "blocks and layers at their best", tries.sites(without | choices, without)
            tries.try_plan(name, choices, sites, ["dynamo"], blocks=names)
        for name, choices in (propose_plans(in_graphs) | {"no generated kernels": without}).items():
            tries.try_plan(name, choices, tries.sites(choices, without), ["dynamo"])
    tries.try_best_with_fewer()


def _trace(tries: Tries, blocks: Blocks = ()) -> list[LayerGroup] | None:
    """Returns the layers in Dynamo's graphs, or None if the model is not traced."""
    if not tries.log.has_time(_MIN_TRACE_S + 6 * tries.call_s, share=1):
        return None
    tries.log.announce(f"tracing the model{' with its blocks rewritten' if blocks else ''}")
    try:
        with tries.log.compiling():
            matches = tries.plans.trace(blocks)
    except torch.AcceleratorError:
        raise
    except Exception as error:
        why = error if isinstance(error, Unusable) else summarise(error)
        what = "No block was rewritten" if blocks else "No plan was compiled"
        tries.record.notes.append(f"{what}, since {why}.")
        return None
    return groups_of_matches(matches)


def _trace_blocks(tries: Tries, as_written: Sequence[LayerGroup], compiles: bool) -> WithBlocks:
    runs = tries.plans.tracer.runs
    tries.block_counts = blocks_in(Counter({it: runs[it] for it in runs if it.aten_graph()}))
    names = suitable([*tries.block_counts], compiles, training=False)
    groups = _trace(tries, names) if names else None
    return WithBlocks.of(names, groups, as_written) if groups else WithBlocks()


def _try_compiled_graphs(
    tries: Tries, groups: Sequence[LayerGroup], blocks: WithBlocks, is_small: bool
) -> None:
    timer = LayerTimer(tries.log.clock, tries.device)
    costs = CompilerCosts(groups, timer)
    own, without, with_blocks = costs.propose(), costs.propose(with_kernels=False), None
    if blocks.names:
        tries.layer_search(compiles=True).add_statistics(blocks.groups)
        block_costs = CompilerCosts(blocks.groups, timer)
        choices = block_costs.propose()
        # The plan keeps the layers as written too, for a call in which a block is not found.
        sites = tries.sites(own | choices, without | block_costs.propose(with_kernels=False))
        name = "blocks and layers chosen for the compiler"
        with_blocks = tries.try_compiled(name, choices, sites, is_free=True, blocks=blocks.names)
    proposed = {RECIPE: (plain := {it: it.channels_last_steps() for it in groups})}
    if with_blocks and not is_small:
        sites = tries.sites(proposed.pop(RECIPE), without)
        recipe = tries.try_compiled(RECIPE, plain, sites, is_free=True)
        if _is_out_of_reach(with_blocks, recipe, costs.saved_us(own)):
            return
    if blocks.replaced:
        tries.search_layers(blocks.replaced, compiles=True, is_last=True)
        own, without = costs.propose(), costs.propose(with_kernels=False)
    proposed = {"layers chosen for the compiler": own} | proposed
    # With many layers, each compile is slow, and a plan that was not made for it seldom wins.
    if is_small:
        # A rewrite that is made of several ops may be slow until a compiler has fused them.
        for group in groups if len(groups) == 1 else ():
            for steps in group.results:
                if group.is_replaced(steps) and not is_generated(steps):
                    proposed[", ".join(step_names(steps))] = {group: steps}
        proposed["layouts chosen for the compiler"] = costs.propose(plain=True)
        proposed |= propose_plans(groups)
    for index, (name, choices) in enumerate(proposed.items()):
        tries.try_compiled(name, choices, tries.sites(choices, without), is_free=index < 2)


def _is_out_of_reach(with_blocks: Entry, recipe: Entry | None, layers_save_us: float) -> bool:
    """Returns whether the layers' rewrites alone are expected to lose to the plan with blocks."""
    return recipe is not None and with_blocks.cost_us < recipe.cost_us - layers_save_us


def search_step(tries: Tries, found: Survey, may_trace: bool) -> None:
    """Tries each pass, as it is called and as a compiled step has it, and then whole steps."""
    compiles = may_trace and may_compile(tries.log, tries.record)
    is_small = len(found.sites) <= _FEW_LAYERS
    as_called = groups_of_calls(found.passes, "{name} of {layer}")

    def try_uncompiled(compiles: bool) -> None:
        tries.search_layers(as_called, compiles, is_last=False, step_s=tries.call_s)
        tries.try_uncompiled(as_called)

    if is_small or not compiles:
        try_uncompiled(compiles)
    if not compiles:
        return
    sites = tries.sites({}, {})
    if not (recipe := tries.try_compiled(RECIPE, {}, sites, is_free=True)):
        if not is_small:
            try_uncompiled(compiles=False)
        return
    # Around a lone layer, a compiler finds too little to catch up with the best plan so far.
    is_lone = found.passes.total() <= len(Pass)
    if not (is_lone and CLEAR_GAIN * tries.plans.best_us(tries.call_s) < recipe.cost_us):
        _try_compiled_steps(tries, found, recipe)
    tries.try_best_with_fewer()


def _try_compiled_steps(tries: Tries, found: Survey, recipe: Entry) -> None:
    recipe_s, label = 1e-6 * recipe.cost_us, "{name} of {layer}" + COMPILED
    counts = Counter[tuple[ConvolutionCall, Pass]]()
    for (call, name), count in found.passes.items():
        counts[call_in_compiled_step(call), name] += count
    groups = groups_of_calls(counts, label)
    runs = tries.plans.tracer.runs
    tries.block_counts, blocks = blocks_in(runs), WithBlocks()
    if names := suitable([*tries.block_counts], compiles=True, training=True):
        passes = Counter(it for region in runs.elements() for it in region.passes(names))
        blocks = WithBlocks.of(names, groups_of_calls(passes, label), groups)
    search = partial(tries.search_layers, compiles=True, is_last=True, step_s=recipe_s)
    search([*groups, *blocks.new_groups], brief=blocks.replaced)
    own, choices = ({it: it.best_alone() for it in each} for each in (groups, blocks.groups))
    without = {it: it.best_alone(with_kernels=False) for it in (*groups, *blocks.groups)}
    if blocks.names:
        title = "blocks and passes chosen for the compiler"
        sites = tries.sites(own | choices, without)
        with_blocks = tries.try_compiled(title, choices, sites, is_free=True, blocks=blocks.names)
        if with_blocks and _is_out_of_reach(with_blocks, recipe, saved_us(own)):
            return
        search(blocks.replaced)
        own = {it: it.best_alone() for it in groups}
        without = {it: it.best_alone(with_kernels=False) for it in groups}
    if saved_us(own) >= _MIN_SAVING_TO_COMPILE * 1e6 * recipe_s:
        sites = tries.sites(own, without)
        tries.try_compiled("passes chosen for the compiler", own, sites, is_free=True)
