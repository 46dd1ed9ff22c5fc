"""Finds a scenario by name or path, and loads it. Loading runs the file's code."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from profiler.errors import InputError, summarise, unknown
from profiler.workload.parameters import Parameter, parameters
from profiler.workload.scenario import Scenario, Variant

_BUILT_IN_VARIANTS = {
    "eager": Variant(),
    "script": Variant(run_as="script"),
    "frozen": Variant(run_as="frozen"),
    "cuda_graph": Variant(run_as="cuda_graph"),
    "compile": Variant(run_as="compile", default=False),
}


@dataclasses.dataclass(frozen=True)
class Loaded:
    path: Path | None
    summary: str
    scenario: Scenario
    parameters: dict[str, Parameter]
    variants: dict[str, Variant]
    brought: bool = False  # a user's layer or model, which was not written to be measured
    notes: list[str] = dataclasses.field(default_factory=list)


def built_in_scenarios() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    shipped = package / "scenarios"  # in a wheel; a checkout has them beside the package
    folder = shipped if shipped.is_dir() else package.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def find_scenario(source: str) -> Path:
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"There is no file {source}. Check the path, or see `fuseprof list`.")
        return Path(source).resolve()
    scenarios = built_in_scenarios()
    if source not in scenarios:
        raise InputError(f"{unknown('scenario', source, scenarios)} Or give a .py file.")
    return scenarios[source]


def portable_source(source: str) -> str:
    """How a job names a scenario: a built-in one by its name, and a file by its full path."""
    path = find_scenario(source)
    return str(path) if source.endswith(".py") else source


def load_scenario(path: Path) -> Loaded:
    module = import_file(path, "fuseprof_scenario")
    scenario = getattr(module, "scenario", None)
    if not isinstance(scenario, Scenario):
        raise InputError(
            f"{path.name} defines no scenario. End it with "
            "`scenario = profiler.Scenario(params=..., build=...)`."
        )
    return dress(scenario, path, (module.__doc__ or "").strip().partition("\n")[0])


def dress(scenario: Scenario, path: Path | None, summary: str = "") -> Loaded:
    variants = _variants(scenario)
    return Loaded(path, summary, scenario, parameters(scenario), variants)


def import_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path.name} raised {summarise(error, path)}. Mend the file.") from None
    return module


def _variants(scenario: Scenario) -> dict[str, Variant]:
    for name, variant in scenario.variants.items():
        if name in _BUILT_IN_VARIANTS:
            raise InputError(f"The variant {name!r} is built in. Give yours another name.")
        if not isinstance(variant, Variant):
            raise InputError(f"The variant {name!r} must be a profiler.Variant.")
        if variant.run_as not in _BUILT_IN_VARIANTS:
            raise unknown("run_as", variant.run_as, _BUILT_IN_VARIANTS)
    variants = _BUILT_IN_VARIANTS | dict(scenario.variants)
    chosen = scenario.default_variants
    for name in [*chosen, *scenario.sweep_variants, scenario.baseline]:
        if name not in variants:
            raise unknown("variant in the scenario's file:", name, variants)
    return {
        name: dataclasses.replace(
            variant,
            needs_cuda=variant.needs_cuda or variant.run_as == "cuda_graph",
            default=name in chosen if chosen else variant.default,
        )
        for name, variant in variants.items()
    }
