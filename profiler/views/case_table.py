"""Cases side by side, one to a row."""

from collections import defaultdict
from collections.abc import Callable

from profiler import units
from profiler.runs.records import Case, Run, case_key
from profiler.runs.relations import unequal
from profiler.views.blocks import Column, Table


def summary_table(run: Run, varying: list[str]) -> Table:
    """Returns one row for each case, without the columns that would say nothing."""
    cases, on_gpu = run.cases, run.environment.on_gpu
    medians = {case.key: case.median_us for case in cases}
    variants = {case.variant for case in cases}

    def cells(cell: Callable[[Case], str]) -> list[str]:
        return [cell(case) if case.status == "ok" else "" for case in cases]

    def column(title: str, cell: Callable[[Case], str], spare: int = 0) -> Column:
        return Column(title, cells(cell), spare=spare)

    def speed(case: Case) -> str:
        if case.tuning and case.tuning.kept_original:  # A ratio would pass noise off as a gain.
            return "no gain"
        base = medians.get(case_key(case.params, run.baseline))
        return f"{base / case.median_us:.2f}×" if base and case.median_us else units.UNKNOWN

    columns = [Column(key, [str(case.params.get(key)) for case in cases]) for key in varying]
    if len(variants) > 1 or not varying:
        columns.append(Column("variant", [case.variant for case in cases], "word"))
    columns.append(Column("median" if on_gpu else "CPU median", [*map(_median, cases)]))
    columns.append(column("IQR", _spread, spare=4 if varying else 0))
    if on_gpu:
        spare = 1 if len(varying) > 2 else 0
        columns.append(column("GPU time", lambda c: units.duration(c.device_time_us), spare))
        columns.append(column("kernels", _kernel_count, spare=6))
    if varying and len({case.flops for case in cases} - {None}) > 1:
        columns.append(column("GFLOP", lambda c: units.number(c.flops and c.flops / 1e9), 2))
    if len(variants) > 1 and any(c.variant == run.baseline and c.median_us for c in cases):
        columns.append(column(f"vs {run.baseline}", speed))
    if varying:
        columns += _workspace(cases, spare=3)
        if any(case.relative_error for case in cases):
            columns.append(column("rel. error", _error, spare=5))
    if not any(case.fused or case.specialise_us for case in cases):
        main = cells(lambda case: " + ".join(case.main_kernels.values()))
        one_layer = all(len({row.weight for row in case.convs}) < 2 for case in cases)
        if one_layer:
            columns.append(Column("main kernel", main, "note" if varying else "text"))
        return Table(columns)
    columns.append(Column("fused", cells(_fused), "text"))
    if any(case.fused for case in cases):
        columns.append(Column("by", cells(_fusers), "word", spare=7))
    return Table(columns)


def fastest_variants(cases: list[Case]) -> list[Case]:
    """Returns the fastest case of each set of parameters, if it leads by more than the noise."""
    groups = defaultdict(list)
    for case in cases:
        groups[frozenset(case.params.items())].append(case)
    ranked = (rivals(group) for group in groups.values())
    return [group[0] for group in ranked if group[1:] and leads(group[0], group[1])]


def rivals(cases: list[Case]) -> list[Case]:
    """Returns the cases whose times compare, the fastest first. Each does the same work."""
    cases = [it for it in cases if it.median_us and not (it.tuning and it.tuning.kept_original)]
    equal = [it for it in cases if all(found.code != "unequal_work" for found in it.findings)]
    # `unequal_work` can also come from a comparison with other parameters, so the FLOPs decide.
    most = max((case.flops or 0 for case in cases if not case.tuning), default=0)
    equal += [it for it in cases if it not in equal and it.flops and not unequal(it.flops, most)]
    return sorted(equal, key=lambda case: case.median_us or 0)


def noise_us(case: Case) -> float:
    """Returns how far a case's times are spread, within a process or between processes."""
    medians = case.process_medians_us or [0]
    return max(case.iqr_us or 0, max(medians) - min(medians))


def leads(fast: Case, slow: Case) -> bool:
    """Returns whether one case is faster than another by more than their noise."""
    return (slow.median_us or 0) - (fast.median_us or 0) > noise_us(fast) + noise_us(slow)


def costs_table(cases: list[Case]) -> Table:
    """Returns what each case cost to warm up, with its peak memory and its error."""

    def if_any(title: str, times_us: list[float | None]) -> list[Column]:
        return [Column(title, [*map(units.duration, times_us)])] if any(times_us) else []

    return Table(
        [
            Column("variant", [case.variant for case in cases], "word"),
            Column("first call", [units.duration(case.first_call_us) for case in cases]),
            *if_any("JIT call", [case.specialise_us for case in cases]),
            *if_any("new shape", [case.new_shape_us for case in cases]),
            Column("warm-ups", [units.count(case.warmup_calls) for case in cases], spare=1),
            Column("samples", [units.count(case.samples) for case in cases], spare=2),
            Column("peak memory", [units.size(case.peak_memory_bytes) for case in cases]),
            *_workspace(cases),
            Column("rel. error", [*map(_error, cases)]),
        ]
    )


def _workspace(cases: list[Case], spare: int = 0) -> list[Column]:
    sizes = [units.size(case.workspace_bytes) if case.status == "ok" else "" for case in cases]
    known = any(case.workspace_bytes is not None for case in cases)
    return [Column("workspace", sizes, spare=spare)] if known else []


def _median(case: Case) -> str:
    noisy = "~" if case.steady is False else ""
    return noisy + units.duration(case.median_us) if case.status == "ok" else case.status


def _spread(case: Case) -> str:
    known = case.iqr_us is not None and case.median_us
    return units.percent((case.iqr_us or 0) / (case.median_us or 1) if known else None)


def _error(case: Case) -> str:
    return units.UNKNOWN if case.relative_error is None else f"{case.relative_error:.2g}"


def _kernel_count(case: Case) -> str:
    return units.count(case.launches if case.device_time_us else None)


def _fused(case: Case) -> str:
    if case.fused is None:
        return "unknown"
    kinds = list(dict.fromkeys(group.ops for group in case.fused))
    return f"{len(kinds)} kinds" if len(kinds) > 2 else ", ".join(kinds) or "nothing"


def _fusers(case: Case) -> str:
    return ", ".join(dict.fromkeys(group.by for group in case.fused or ()))
