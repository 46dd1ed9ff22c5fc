"""The `list` command."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from profiler.cli.output import Format, print_blocks, print_text
from profiler.runs.records import Value
from profiler.views.scenario_list import scenarios_csv, scenarios_json, scenarios_page
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.parameters import Axes, Parameter, grid_parts, grid_values
from profiler.workload.sources.scenario_file import built_in_scenarios, find_scenario, load_scenario


def list_scenarios(
    source: Annotated[
        str | None, typer.Argument(metavar="NAME|FILE.py", help="Just this scenario.")
    ] = None,
    format: Format = "table",
) -> None:
    """List the scenarios, with their parameters and variants."""
    paths = [find_scenario(source)] if source else built_in_scenarios().values()
    with redirect_stdout(sys.stderr):  # A scenario file may print.
        entries = [_describe(path.stem, load_scenario(path)) for path in paths]
    if format == "json":
        print_text(scenarios_json(entries))
    elif format == "csv":
        print_text(scenarios_csv(entries))
    else:
        print_blocks(scenarios_page(entries), format)


def _values(parts: list[Axes], parameter: Parameter) -> list[Value]:
    """Returns a parameter's values in a grid. A part that does not set it has the default."""
    filled = [{parameter.name: [parameter.default]} | part for part in parts]
    return grid_values(filled, parameter.name) if grid_values(parts, parameter.name) else []


def _describe(title: str, loaded: LoadedScenario) -> dict[str, Any]:
    from profiler.backends import variants_of  # This imports torch, which other commands avoid.

    scenario = loaded.scenario
    grid, usual = (grid_parts(g, loaded.parameters) for g in (scenario.grid, scenario.default_grid))
    return {
        "name": title,
        "summary": loaded.summary,
        "params": [
            {
                "name": name,
                "type": " or ".join(parameter.choices) or parameter.type.__name__,
                "default": parameter.default,
                "cpu_default": scenario.cpu_defaults.get(name, parameter.default),
                "grid": _values(grid, parameter),
                "default_grid": _values(usual, parameter),
            }
            for name, parameter in loaded.parameters.items()
        ],
        "variants": [
            {"name": name, "default": variant.default, "needs_cuda": variant.needs_cuda}
            for name, variant in variants_of(scenario).items()
        ],
    }
