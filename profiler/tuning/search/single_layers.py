"""Tunes a call's layers one at a time, where there is no memory for whole calls."""

from dataclasses import replace

import torch

from profiler.runs.tuning import Allowed, Tuning
from profiler.tuning.copies import dropping_activations, without_outside_hooks
from profiler.tuning.plan import ExamplePlan
from profiler.tuning.runtime.preparing import shapes_of
from profiler.tuning.search.layer_group import groups_of_calls, host_cost_us
from profiler.tuning.search.layer_search import LayerSearch
from profiler.tuning.search.log import TRY_LIMIT_S, SearchLog, default_budget_s
from profiler.tuning.search.timing import LayerTimer
from profiler.tuning.survey import survey
from profiler.workload.scenario import Workload


def tune_single_layers(
    workload: Workload, device: torch.device, log: SearchLog, budget_s: float | None
) -> tuple[Tuning, ExamplePlan]:
    """Returns an uncompiled plan. Each pass is checked, but no whole call is checked or timed."""
    training = bool(workload.pass_)
    with torch.set_grad_enabled(training), without_outside_hooks(workload.fn):
        with dropping_activations():
            found = survey(replace(workload, pass_=None))
        log.budget_s = budget_s or log.elapsed_s + default_budget_s(len(found.sites), training)
        groups = groups_of_calls(found.passes, "{name} of {layer}" if training else "{layer}")
        timer = LayerTimer(log.clock, device)
        LayerSearch(log, timer, Allowed(), TRY_LIMIT_S, for_compiler=False).run(groups, share=1)
    choices = {it: it.best_alone(host_cost_us(device)) for it in groups}
    sites = [
        it.site_plan(steps, steps, it.best_alone(with_kernels=False))
        for it, steps in choices.items()
    ]
    plan = ExamplePlan(input_shapes=shapes_of(workload), sites=tuple(sites))
    record = Tuning(
        allow=None,
        budget_s=log.budget_s,
        seconds=log.elapsed_s,
        kept_original=plan.changes_nothing,
        layers=[it.mark_winner(steps) for it, steps in choices.items()],
        tries=log.tries,
        untried=log.untried,
        training=training,
        live_weights=True,
        single_layers=True,
    )
    return record, plan
