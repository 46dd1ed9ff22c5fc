"""Finds a scenario by name or path, and loads it. Loading runs the file's code."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from profiler.errors import InputError, summarise, unknown
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.parameters import parameters
from profiler.workload.scenario import Scenario, Variant


def built_in_scenarios() -> dict[str, Path]:
    """Returns the file of each built-in scenario, by name."""
    package = Path(__file__).resolve().parents[2]
    # A wheel has the folder inside the package, and a checkout has it beside the package.
    shipped = package / "scenarios"
    folder = shipped if shipped.is_dir() else package.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def find_scenario(source: str) -> Path:
    """Returns the file that a built-in scenario's name or a path refers to."""
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"There is no file {source}. Check the path, or see `fuseprof list`.")
        return Path(source).resolve()
    scenarios = built_in_scenarios()
    if source not in scenarios:
        raise InputError(f"{unknown('scenario', source, scenarios)} Or give a .py file.")
    return scenarios[source]


def absolute_scenario_source(source: str) -> str:
    """Makes a file's path absolute, so that the run can be resumed from another folder."""
    path = find_scenario(source)
    return str(path) if source.endswith(".py") else source


def load_scenario(path: Path) -> LoadedScenario:
    """Runs a scenario file, and checks the scenario that it defines."""
    module = import_file(path, "fuseprof_scenario")
    scenario = getattr(module, "scenario", None)
    if not isinstance(scenario, Scenario):
        raise InputError(
            f"{path.name} defines no scenario. End it with "
            "`scenario = profiler.Scenario(params=..., build=...)`."
        )
    for name, variant in scenario.variants.items():
        if not isinstance(variant, Variant):
            raise InputError(f"The variant {name!r} must be a profiler.Variant.")
    summary = (module.__doc__ or "").strip().partition("\n")[0]
    return LoadedScenario(scenario, parameters(scenario), path, summary)


def import_file(path: Path, name: str) -> ModuleType:
    """Imports a user's Python file as the module `name`. It can import the files beside it."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path.name} raised {summarise(error, path)}. Fix the file.") from None
    return module
