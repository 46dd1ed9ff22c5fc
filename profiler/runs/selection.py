"""Picks cases by their values, and tells which parameters set them apart."""

from collections.abc import Mapping, Sequence

from profiler.errors import InputError, unknown
from profiler.runs.records import Case, Params


def pick_cases(
    cases: list[Case], values: Mapping[str, Sequence[object]], variants: Sequence[str]
) -> list[Case]:
    """Returns the cases that --set and --variants select, or raises InputError."""
    picked = cases
    for variant in variants:
        if variant not in (known := dict.fromkeys(case.variant for case in cases)):
            raise unknown("variant", variant, known)
    for name, wanted in values.items():
        if name not in (known := dict.fromkeys(key for case in cases for key in case.params)):
            raise unknown("parameter", name, known)
        spelled = {str(value).lower() for value in wanted}
        picked = [case for case in picked if str(case.params.get(name)).lower() in spelled]
    picked = [case for case in picked if case.variant in variants or not variants]
    if cases and not picked:
        raise InputError("No case has those values. Leave out --set to see them all.")
    return picked


def varying(sets: Sequence[Params]) -> list[str]:
    """Returns the names of the parameters that do not have the same value in every set."""
    names = dict.fromkeys(name for params in sets for name in params)
    return [name for name in names if len({params.get(name) for params in sets}) > 1]
