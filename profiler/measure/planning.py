"""Turns a job into the cases to measure."""

from profiler.errors import InputError, unknown
from profiler.measure.messages import Request
from profiler.runs.folder import trace_name
from profiler.runs.records import TUNED, Job
from profiler.workload.grids import parameter_sets
from profiler.workload.loading import Loaded


def plan_cases(job: Job, loaded: Loaded, on_gpu: bool) -> list[Request]:
    scenario = loaded.scenario
    tuned = job.settings.tuned_variants
    for name in job.variants:
        if name not in loaded.variants and name.startswith(TUNED):
            raise InputError(f"The variant {name!r} needs --tune, and a lower precision --allow.")
        if name not in loaded.variants:
            raise unknown("variant", name, loaded.variants)
    usual = scenario.default_variants or [
        name
        for name, variant in loaded.variants.items()
        if variant.default and (on_gpu or not variant.needs_cuda)
    ]
    names = dict.fromkeys(job.variants or (job.sweep and scenario.sweep_variants) or usual)
    names |= dict.fromkeys([] if tuned.keys() & names.keys() else tuned)
    cases = [
        (params, name)
        for params in parameter_sets(loaded, job.values, on_cpu=not on_gpu, sweep=job.sweep)
        for name in names
        if all(params[key] in values for key, values in loaded.variants[name].only.items())
    ]
    if not cases:
        name = next(iter(names))
        only = loaded.variants[name].only.items()
        wanted = " ".join(f"--set {key}={','.join(map(str, values))}" for key, values in only)
        raise InputError(f"The variant {name!r} does not exist for these values. Add {wanted}.")
    several = len(cases) > len(names)
    return [
        Request(
            params, name, trace_name(i, name, len(cases)), f"{name}{f'_{i + 1:03}' * several}.py"
        )
        for i, (params, name) in enumerate(cases)
    ]
