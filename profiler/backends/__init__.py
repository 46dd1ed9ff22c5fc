"""The ways to execute a workload.

Every file or folder here that has a `BACKENDS` list is found by `all_backends`, and each of its
backends becomes a built-in variant. `interface.py` says what a backend provides.
"""

import dataclasses
import importlib
import pkgutil
from functools import cache

from profiler.backends.interface import Backend
from profiler.errors import InputError, unknown
from profiler.workload.scenario import Scenario, Variant


@cache
def all_backends() -> dict[str, Backend]:
    """Returns every backend by name, in the order in which their variants run."""
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    backends = [backend for module in modules for backend in getattr(module, "BACKENDS", [])]
    return {backend.name: backend for backend in sorted(backends, key=lambda each: each.order)}


def variants_of(scenario: Scenario) -> dict[str, Variant]:
    """Returns one variant for each backend, followed by the scenario's own variants."""
    backends = all_backends()
    for name, variant in scenario.variants.items():
        if name in backends:
            raise InputError(f"The variant {name!r} is built in. Give yours another name.")
        if variant.run_as not in backends:
            raise unknown("run_as", variant.run_as, backends)
    variants = {name: Variant(run_as=name, default=b.default) for name, b in backends.items()}
    variants |= scenario.variants
    defaults = scenario.default_variants
    for name in [*defaults, *scenario.sweep_variants, scenario.baseline]:
        if name not in variants:
            raise unknown("variant in the scenario's file:", name, variants)
    return {
        name: dataclasses.replace(
            variant,
            needs_cuda=variant.needs_cuda or backends[variant.run_as].needs_cuda,
            default=name in defaults if defaults else variant.default,
        )
        for name, variant in variants.items()
    }
