"""JSON and CSV, with every key and full names."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from profiler.errors import unknown
from profiler.explain.attribution.module_tree import by_class
from profiler.explain.attribution.modules import ModuleRow
from profiler.explain.explanation import Explanation
from profiler.explain.files import Unreadable
from profiler.explain.fusion.report import FusionReport
from profiler.explain.kernels.counters import Counters
from profiler.explain.memory.records import MemoryRow
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.ops.matmul_table import MatmulRow
from profiler.explain.ops.roofline_table import RooflineRow
from profiler.explain.tables import KernelRow, OpRow, Row
from profiler.runs.compare.records import Comparison, Pair, Unmatched
from profiler.runs.records import Case, Run
from profiler.runs.tuning import Try, Tuning
from profiler.units import printable
from profiler.version import FORMAT_VERSION

_ROW_TYPES: dict[str, type[msgspec.Struct]] = {
    "kernel": KernelRow,
    "op": OpRow,
    "conv": ConvRow,
    "matmul": MatmulRow,
    "module": ModuleRow,
    "class": ModuleRow,
    "roofline": RooflineRow,
    "category": Row,
    "range": Row,
    "memory": MemoryRow,
}
_NESTED = (
    "params",
    "kernels",
    "convs",
    "primitives",
    "modules",
    "fusion",
    "graph",
    "tuning",
    "breakdown",
    "matmuls",
    "roofline",
    "ranges",
    "memory",
)
_CASE_KEYS = [key for key in Case.__struct_fields__ if key not in (*_NESTED, "variant", "device")]


class Grid(NamedTuple):
    """The header and the rows of a CSV file or a DataFrame."""

    header: list[str]
    rows: list[list[Any]]


def to_json(document: object) -> str:
    """Encodes a record as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode() + "\n"


def traces_json(traces: Sequence[Explanation], errors: Sequence[Unreadable]) -> str:
    """Returns the JSON document of `fuseprof trace`."""
    return to_json({"format_version": FORMAT_VERSION, "traces": traces, "errors": errors})


def traces_grid(traces: Sequence[Explanation]) -> Grid:
    """Joins the rows of one or more traces that have the same table."""
    keys = _ROW_TYPES[traces[0].by].__struct_encode_fields__
    rows = [
        [trace.path, trace.clock, *msgspec.structs.astuple(row)]
        for trace in traces
        for row in trace.rows
    ]
    return Grid(["path", "clock", *keys], rows)


def run_grid(run: Run, by: str) -> Grid:
    """Returns one row for each case, or for each row of one of the cases' tables."""
    if by not in _RUN_TABLES:
        raise unknown("table", by, _RUN_TABLES)
    keys, rows_of = _RUN_TABLES[by]
    params = list(dict.fromkeys(name for case in run.cases for name in case.params))
    rows = [
        [*map(case.params.get, params), case.variant, run.device_of(case), *row]
        for case in run.cases
        for row in rows_of(case)
    ]
    return Grid(_header(params, ["variant", "device", *keys]), rows)


def comparison_grid(result: Comparison) -> Grid:
    """Returns the matched cases, followed by the unmatched ones."""
    cases: list[Pair | Unmatched] = [*result.rows, *result.unmatched]
    params = list(dict.fromkeys(name for case in cases for name in case.params))
    fields = dict.fromkeys(Pair.__struct_fields__ + Unmatched.__struct_fields__)
    keys = [key for key in fields if key not in _NESTED]
    rows = [[*map(c.params.get, params), *(getattr(c, key, None) for key in keys)] for c in cases]
    return Grid(_header(params, keys), rows)


def tries_grid(tuning: Tuning | None) -> Grid:
    """Returns one row for each try of a search, for all of its examples."""
    tries = [each for search in tuning.searches for each in search.tries] if tuning else []
    rows = [[*msgspec.structs.astuple(each)] for each in tries]
    return Grid([*Try.__struct_fields__], rows)


def to_csv(header: list[str], rows: Iterable[list[Any]]) -> str:
    """Writes rows as CSV that a spreadsheet can open safely."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in [header, *rows])
    return text.getvalue()


def _case_row(case: Case) -> list[Sequence[Any]]:
    codes = {"findings": [finding.code for finding in case.findings]}
    return [[codes.get(key, getattr(case, key)) for key in _CASE_KEYS]]


def _fusion_rows(case: Case) -> list[Sequence[Any]]:
    report = case.fusion or FusionReport([], {}, [], None)
    return [
        *(["fused", g.ops, g.by, g.in_graph, g.in_trace, None, None, None] for g in report.groups),
        *(
            ["folded", op, None, count, None, None, None, None]
            for op, count in report.folded.items()
        ),
        *(
            [
                "unfused",
                c.ops,
                None,
                c.count,
                None,
                c.cost_us,
                [r.code for r in c.reasons],
                c.modules,
            ]
            for c in report.unfused
        ),
    ]


def _records(
    by: str, field: str
) -> tuple[Sequence[str], Callable[[Case], Iterable[Sequence[Any]]]]:
    keys = _ROW_TYPES[by].__struct_encode_fields__
    return keys, lambda case: map(msgspec.structs.astuple, getattr(case, field))


_RUN_TABLES = {
    "case": (_CASE_KEYS, _case_row),
    "kernel": _records("kernel", "kernels"),
    "conv": _records("conv", "convs"),
    "matmul": _records("matmul", "matmuls"),
    "roofline": _records("roofline", "roofline"),
    "module": _records("module", "modules"),
    "range": _records("range", "ranges"),
    "memory": (
        MemoryRow.__struct_fields__,
        lambda case: map(msgspec.structs.astuple, case.memory.owners if case.memory else []),
    ),
    "class": (
        ModuleRow.__struct_encode_fields__,
        lambda case: map(msgspec.structs.astuple, by_class(case.modules)),
    ),
    "fusion": (
        ["kind", "ops", "by", "count", "in_trace", "cost_us", "reasons", "modules"],
        _fusion_rows,
    ),
    "tuning": (Try.__struct_fields__, lambda case: tries_grid(case.tuning).rows),
}


def _header(params: list[str], own: list[str]) -> list[str]:
    return [*(f"param_{name}" if name in own else name for name in params), *own]


def _cell(value: Any) -> Any:
    if isinstance(value, Counters):
        return msgspec.json.encode(value).decode()
    if isinstance(value, list | tuple):
        items = (_cell(item) if isinstance(item, tuple) else item for item in value)
        items = ("" if item is None else item for item in items)
        value = ("x" if value and isinstance(value[0], int) else "; ").join(map(str, items))
    if isinstance(value, str):
        # A leading quote stops a spreadsheet from running the text as a formula.
        formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{printable(value)}" if formula else printable(value)
    return value
