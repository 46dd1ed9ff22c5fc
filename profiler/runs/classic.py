"""Reads and writes the CSV layouts of the scripts that conv_add_relu and depthwise replace."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from profiler.errors import InputError
from profiler.runs.records import EAGER, Case, Params, Run, cudnn_number

Cells = dict[str, float]  # These are a row's figures, by column.


@dataclass(frozen=True)
class Layout:
    """How one classic table's columns correspond to a scenario's parameters and times."""

    scenario: str
    header: list[str]
    columns: dict[str, str]  # These parameters have a column.
    implied: Params  # These parameters have no column, and always have these values.
    variant: str
    times: dict[str, Params]  # Each column of times stands for these parameter values.
    unit_us: float
    derived: Callable[[Cells], Cells]  # This computes the columns that follow from the others.

    @property
    def parameters(self) -> set[str]:
        """The names of all the scenario's parameters."""
        return {*self.columns, *self.implied, *(k for own in self.times.values() for k in own)}


def _depthwise_columns(cells: Cells) -> Cells:
    channels = cells["in_channels"]
    derived = {"out_channels": channels, "groups": channels, "pad": cells["kW,_kH"] // 2}
    if "time_all" in cells and "time_fwd" in cells:
        derived["time_bwd"] = cells["time_all"] - cells["time_fwd"]
    return derived


LAYOUTS = [
    Layout(
        scenario="conv_add_relu",
        header=["N", "tdim", "wdim", "ch", "is_channels_last", "ms"],
        columns={
            "batch": "N",
            "size": "tdim",
            "kernel": "wdim",
            "channels": "ch",
            "layout": "is_channels_last",
        },
        implied={"depth": 100, "dtype": "float32"},
        variant="script",
        times={"ms": {}},
        unit_us=1e3,
        derived=lambda cells: {},
    ),
    Layout(
        scenario="depthwise",
        header=[
            *("cudnn", "batch_size", "in_channels", "out_channels", "w_h", "kW,_kH", "stride"),
            *("pad", "groups", "time_fwd", "time_bwd", "time_all"),
        ],
        columns={
            "batch": "batch_size",
            "channels": "in_channels",
            "size": "w_h",
            "stride": "stride",
            "kernel": "kW,_kH",
        },
        implied={"dtype": "float16"},
        variant=EAGER,
        times={"time_fwd": {"pass": "forward"}, "time_all": {"pass": "forward_backward"}},
        unit_us=1e6,
        derived=_depthwise_columns,
    ),
]
_MEMORY_LAYOUTS = ["contiguous", "channels_last"]  # A table writes these as 0 and 1.


@dataclass(frozen=True)
class ClassicTable:
    """A run as a classic table, with warnings about what the table cannot hold."""

    header: list[str]
    rows: list[list[float | None]]
    warnings: list[str]


def layout_for(params: Params) -> Layout:
    """Returns the layout for cases with these parameters, or raises InputError."""
    for layout in LAYOUTS:
        if layout.parameters == params.keys():
            return layout
    names = " and ".join(layout.scenario for layout in LAYOUTS)
    raise InputError(f"Only {names} have a classic format. Use --format csv.")


def classic_table(run: Run) -> ClassicTable:
    """Converts a run's measured cases to the rows of its scenario's classic table."""
    measured = [case for case in run.cases if case.median_us]
    if not measured:
        raise InputError("This run has no measured case, so it has no classic table.")
    layout = layout_for(measured[0].params)
    cases, warnings = _one_of_each(measured, layout)
    rows: dict[tuple[float, ...], Cells] = defaultdict(dict)
    for case in cases:
        numbered = case.params | {"layout": case.params.get("layout") == _MEMORY_LAYOUTS[1]}
        cells: Cells = {column: int(numbered[name]) for name, column in layout.columns.items()}
        for column, own in layout.times.items():
            if own.items() <= case.params.items() and case.median_us:
                rows[tuple(cells.values())] |= cells | {column: case.median_us / layout.unit_us}
    if missing := sum(case.status != "ok" for case in run.cases):
        warnings.append(f"Skipped and failed cases ({missing}) are not in the classic table.")
    if not run.environment.on_gpu:
        warnings.append("These are CPU times, which the classic table cannot say.")
    if run.environment.cold:
        warnings.append("These times are with a cold cache, which the classic table cannot say.")
    version = {"cudnn": cudnn_number(run.environment.cudnn)}
    whole = [cells | layout.derived(cells) | version for cells in rows.values()]
    return ClassicTable(layout.header, [[*map(row.get, layout.header)] for row in whole], warnings)


def _one_of_each(cases: list[Case], layout: Layout) -> tuple[list[Case], list[str]]:
    """Keeps one value of each parameter that has no column: the classic one, or the only one."""
    warnings = []
    for name, usual in {"variant": layout.variant, **layout.implied}.items():
        values = [case.params.get(name, case.variant) for case in cases]
        found = list(dict.fromkeys(values))
        if usual in found and len(found) > 1:
            cases = [case for case, value in zip(cases, values, strict=True) if value == usual]
            warnings.append(f"The classic table holds only the cases with {name} {usual}.")
        elif len(found) > 1:
            flag = f"--variants {found[0]}" if name == "variant" else f"--set {name}={found[0]}"
            raise InputError(
                f"The classic table has no column for {name}. Pick one: fuseprof show RUN {flag} "
                "--format classic."
            )
        elif found != [usual]:
            warnings.append(
                f"A classic table means {name} {usual}, and this run has {found[0]}. "
                "`compare` cannot tell that from the table; give it the run."
            )
    return cases, warnings


def row_cases(layout: Layout, cells: Cells) -> list[Case]:
    """Returns the cases that a row stands for, or raises ValueError with what is wrong with it."""
    params: Params = {}
    for name, column in layout.columns.items():
        value = cells[column]
        if value % 1 or not (value in (0, 1) if name == "layout" else value > 0):
            raise ValueError(f"{column} cannot be {value:g}")
        params[name] = _MEMORY_LAYOUTS[int(value)] if name == "layout" else int(value)
    for column, value in layout.derived({c: cells[c] for c in layout.columns.values()}).items():
        if cells.get(column, value) != value:
            raise ValueError(f"{column} is {cells[column]:g}, where this workload has {value:g}")
    cases = []
    for column in [column for column in layout.times if column in cells]:
        if not 1e-12 < cells[column] < 1e12:
            raise ValueError(f"{column} is {cells[column]:g}, which is no time")
        values, time = (
            params | layout.implied | layout.times[column],
            cells[column] * layout.unit_us,
        )
        cases.append(Case(params=values, variant=layout.variant, status="ok", median_us=time))
    if not cases:
        raise ValueError("it has no time")
    return cases
