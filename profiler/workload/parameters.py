"""A scenario's typed parameters, and the values that its grids give them."""

import dataclasses
import keyword
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from profiler.errors import InputError, unknown
from profiler.runs.records import Params, Value
from profiler.workload.scenario import Grid, Scenario

Axes = dict[str, list[Value]]

_PLAIN_TYPES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One field of a scenario's `params` dataclass."""

    name: str
    type: Any
    default: Value

    @property
    def choices(self) -> list[str]:
        """The allowed values of a `Literal` parameter. Other types have none."""
        return [str(choice) for choice in get_args(self.type)]

    def convert(self, given: object) -> Value:
        """Converts a value from the command line or a grid to this parameter's type."""
        if self.choices:
            if str(given) not in self.choices:
                raise unknown(self.name, str(given), self.choices)
            value: Value = get_args(self.type)[self.choices.index(str(given))]
            return value
        try:
            value = msgspec.convert(given, self.type, strict=False)
        except msgspec.ValidationError:
            value = math.nan
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{self.name} must be {_PLAIN_TYPES[self.type]}, not {given!r}.")
        return value


def parameters(scenario: Scenario) -> dict[str, Parameter]:
    """Returns a scenario's parameters by name, after checking them and the scenario's grids."""
    if not (isinstance(scenario.params, type) and dataclasses.is_dataclass(scenario.params)):
        raise InputError("A scenario's `params` must be a class marked with @dataclass.")
    try:
        types = get_type_hints(scenario.params)
    except NameError as error:
        raise InputError(f"A parameter's type is not imported: {error}.") from None
    found = {}
    for field in dataclasses.fields(scenario.params):
        kind = types[field.name]
        if field.default is dataclasses.MISSING or not (
            kind in _PLAIN_TYPES or get_origin(kind) is Literal
        ):
            raise InputError(
                f"The parameter {field.name!r} needs a default, and one of the types int, float, "
                "bool, str or Literal[...]."
            )
        name = field.name.removesuffix("_")
        name = name if keyword.iskeyword(name) else field.name
        found[name] = Parameter(name, kind, field.default)
    grids = [scenario.grid, scenario.default_grid, scenario.cpu_defaults]
    for grid in grids + [variant.only for variant in scenario.variants.values()]:
        grid_parts(grid, found)
    return found


def instantiate(scenario: Scenario, params: Params) -> Any:
    """Creates the scenario's `params` object. A parameter such as `pass` is the field `pass_`."""
    fields = {f"{k}_" if keyword.iskeyword(k) else k: v for k, v in params.items()}
    return scenario.params(**fields)


def grid_parts(grid: Grid, known: Mapping[str, Parameter]) -> list[Axes]:
    """Splits a grid into the products whose union it is, and converts each value to its type."""

    def axis(name: str, values: Any) -> list[Value]:
        if name not in known:
            raise unknown("parameter in the scenario's file:", name, known)
        several = isinstance(values, Iterable) and not isinstance(values, str)
        return list(dict.fromkeys(map(known[name].convert, values if several else [values])))

    parts = [grid] if isinstance(grid, Mapping) else grid or [{}]
    return [{name: axis(name, values) for name, values in part.items()} for part in parts]


def grid_values(parts: list[Axes], name: str) -> list[Value]:
    """Lists the distinct values that the parts of a grid give to one parameter."""
    return list(dict.fromkeys(value for part in parts for value in part.get(name, [])))
