"""Turns a job into the list of cases to measure."""

from profiler.backends import variants_of
from profiler.errors import InputError, unknown
from profiler.jobs.protocol import CaseRequest
from profiler.runs.folder import trace_name
from profiler.runs.records import TUNED, Job
from profiler.workload.grids import parameter_sets
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.scenario import Scenario, Variant


def available_variants(job: Job, scenario: Scenario) -> dict[str, Variant]:
    """Returns the built-in variants, the scenario's own, and those that --tune adds."""
    variants = variants_of(scenario)
    for name in job.settings.tuned_variants:
        if name in variants:
            raise InputError(f"--tune adds the variant {name!r}. Give yours another name.")
        variants[name] = Variant(default=False)
    return variants


def plan_cases(
    job: Job, loaded: LoadedScenario, variants: dict[str, Variant], on_gpu: bool
) -> list[CaseRequest]:
    """Pairs each set of parameters with each chosen variant that exists for it."""
    names = _chosen_variants(job, loaded.scenario, variants, on_gpu)
    cases = [
        (params, name)
        for params in parameter_sets(loaded, job.values, on_cpu=not on_gpu, sweep=job.sweep)
        for name in names
        if all(params[key] in values for key, values in variants[name].only.items())
    ]
    if not cases:
        only = variants[names[0]].only.items()
        wanted = " ".join(f"--set {key}={','.join(map(str, values))}" for key, values in only)
        raise InputError(f"The variant {names[0]!r} does not exist for these values. Add {wanted}.")
    requests = []
    for index, (params, name) in enumerate(cases):
        emitted = f"{name}_{index + 1:03}.py" if len(cases) > len(names) else f"{name}.py"
        requests.append(CaseRequest(params, name, trace_name(index, name, len(cases)), emitted))
    return requests


def _chosen_variants(
    job: Job, scenario: Scenario, variants: dict[str, Variant], on_gpu: bool
) -> list[str]:
    for name in job.variants:
        if name not in variants and name.startswith(TUNED):
            raise InputError(f"The variant {name!r} needs --tune, and an inexact one --allow.")
        if name not in variants:
            raise unknown("variant", name, variants)
    defaults = scenario.default_variants or [
        name
        for name, variant in variants.items()
        if variant.default and (on_gpu or not variant.needs_cuda)
    ]
    if job.sweep and scenario.sweep_variants:
        defaults = scenario.sweep_variants
    names = list(dict.fromkeys(job.variants or defaults))
    if not any(name in job.settings.tuned_variants for name in names):
        names += job.settings.tuned_variants
    return names
