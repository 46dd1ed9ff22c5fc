"""The sets of parameters that a command line asks for."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

from profiler.errors import InputError, summarise, unknown
from profiler.runs.records import Params, Value
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.parameters import Axes, grid_parts, grid_values, instantiate

_MAX_PARAMETER_SETS = 100_000


def parameter_sets(
    loaded: LoadedScenario, values: Mapping[str, Sequence[str]], *, on_cpu: bool, sweep: bool
) -> list[Params]:
    """Multiplies out the given values, over the grid in a sweep and otherwise over the defaults."""
    scenario, known = loaded.scenario, loaded.parameters
    if sweep and not scenario.grid:
        raise InputError("This scenario has no grid to sweep. Give values with --set KEY=A,B.")
    for name in values:
        if name not in known:
            raise unknown("parameter", name, known)
    [given] = grid_parts(values, known)
    defaults: Axes = {name: [parameter.default] for name, parameter in known.items()}
    if on_cpu:
        defaults |= grid_parts(scenario.cpu_defaults, known)[0]
    parts = grid_parts(scenario.grid if sweep else scenario.default_grid, known)
    parts = [defaults | part | (_narrow(part, parts, given) if sweep else given) for part in parts]
    size = sum(math.prod(map(len, part.values())) for part in parts)
    if not size:
        raise InputError("The grid has no case with all those values. Leave out --sweep to run it.")
    if size > _MAX_PARAMETER_SETS:
        raise InputError(
            f"The values must give 1 to {_MAX_PARAMETER_SETS:,} cases. Change them with --set."
        )
    rows = dict.fromkeys(row for part in parts for row in product(*part.values()))
    sets = [dict(zip(known, row, strict=True)) for row in rows]
    for params in sets:
        try:
            instantiate(scenario, params)
        except Exception as error:
            cause = str(error) if isinstance(error, ValueError) else summarise(error)
            raise InputError(f"Bad parameters: {cause.rstrip('.')}.") from None
    return sets


def _narrow(part: Axes, parts: list[Axes], given: Axes) -> Axes:
    """Applies --set to one part of a grid.

    A value that the grid has keeps the cases with that value. A new value goes into every case.
    """

    def applies(name: str, value: Value) -> bool:
        return name not in part or value in part[name] or value not in grid_values(parts, name)

    return {name: [v for v in values if applies(name, v)] for name, values in given.items()}
