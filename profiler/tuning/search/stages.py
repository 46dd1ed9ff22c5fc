"""The order in which a search tries things, for inference and for a training step."""

from collections import Counter
from collections.abc import Sequence

import torch

from profiler.errors import summarise
from profiler.tuning.rewrite import Pass, is_generated, step_names
from profiler.tuning.runtime.regions import Unusable
from profiler.tuning.runtime.training_pass import call_in_compiled_step
from profiler.tuning.search.coverage import calls_outside
from profiler.tuning.search.layer_group import (
    LayerGroup,
    groups_of_calls,
    groups_of_matches,
)
from profiler.tuning.search.plan_search import RECIPE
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
    tries.search_layers(groups, compiles, is_last=not is_small)
    if is_small or alone or not compiles:
        tries.try_uncompiled(tries.groups)
    if in_graphs is None:
        return
    if compiles:
        _try_compiled_graphs(tries, in_graphs, is_small)
    without = next(iter(propose_plans(in_graphs, with_kernels=False).values()))
    if is_small or not any("inductor" in it.result.rewrites for it in tries.plans.entries):
        for name, choices in (propose_plans(in_graphs) | {"no generated kernels": without}).items():
            tries.try_plan(name, choices, tries.sites(choices, without), ["dynamo"])
    tries.try_best_with_fewer()


def _trace(tries: Tries) -> list[LayerGroup] | None:
    """Returns the layers in Dynamo's graphs, or None if the model is not traced."""
    if not tries.log.has_time(_MIN_TRACE_S + 6 * tries.call_s, share=1):
        return None
    tries.log.announce("tracing the model")
    try:
        with tries.log.compiling():
            matches = tries.plans.trace()
    except torch.AcceleratorError:
        raise
    except Exception as error:
        why = error if isinstance(error, Unusable) else summarise(error)
        tries.record.notes.append(f"No plan was compiled, since {why}.")
        return None
    return groups_of_matches(matches)


def _try_compiled_graphs(tries: Tries, groups: Sequence[LayerGroup], is_small: bool) -> None:
    costs = CompilerCosts(groups, LayerTimer(tries.log.clock, tries.device))
    proposed = {"layers chosen for the compiler": costs.propose()}
    without = costs.propose(with_kernels=False)
    proposed[RECIPE] = {it: it.channels_last_steps() for it in groups}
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
    recipe_s = 1e-6 * recipe.cost_us
    # Around a lone layer, a compiler finds too little to catch up with the best plan so far.
    is_lone = found.passes.total() <= len(Pass)
    if not (is_lone and CLEAR_GAIN * tries.plans.best_us(tries.call_s) < recipe.cost_us):
        counts = Counter[tuple[ConvolutionCall, Pass]]()
        for (call, name), count in found.passes.items():
            counts[call_in_compiled_step(call), name] += count
        groups = groups_of_calls(counts, "{name} of {layer}" + COMPILED)
        tries.search_layers(groups, compiles, is_last=True, step_s=recipe_s)
        choices = {it: it.best_alone() for it in groups}
        if saved_us(choices) >= _MIN_SAVING_TO_COMPILE * 1e6 * recipe_s:
            without = {it: it.best_alone(with_kernels=False) for it in groups}
            sites = tries.sites(choices, without)
            tries.try_compiled("passes chosen for the compiler", choices, sites, is_free=True)
    tries.try_best_with_fewer()
