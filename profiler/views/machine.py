"""JSON and CSV, with every key and full names."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from profiler.explain.conv_table import ConvRow
from profiler.explain.report import TraceReport, Unreadable
from profiler.explain.tables import KernelRow, OpRow, Row
from profiler.runs.comparison import Comparison, Pair, Unmatched
from profiler.runs.records import Case, Run
from profiler.version import FORMAT_VERSION
from profiler.views.units import printable

_ROW_TYPES: dict[str, type[msgspec.Struct]] = {
    "kernel": KernelRow,
    "op": OpRow,
    "conv": ConvRow,
    "category": Row,
}
_NESTED = ("params", "kernels", "convs", "primitives")


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode() + "\n"


def traces_json(reports: Sequence[TraceReport], errors: Sequence[Unreadable]) -> str:
    return to_json({"format_version": FORMAT_VERSION, "traces": reports, "errors": errors})


def traces_csv(reports: Sequence[TraceReport]) -> str:
    """For one or more reports with the same table."""
    keys = _ROW_TYPES[reports[0].by].__struct_encode_fields__
    rows = (
        [report.path, report.clock, *msgspec.structs.astuple(row)]
        for report in reports
        for row in report.rows
    )
    return to_csv(["path", "clock", *keys], rows)


def run_csv(run: Run, by: str) -> str:
    """One row per case, or per kernel or convolution of each case."""
    params = list(dict.fromkeys(name for case in run.cases for name in case.params))
    if by == "case":
        keys = [key for key in Case.__struct_fields__ if key not in (*_NESTED, "variant", "device")]
    else:
        keys = list(_ROW_TYPES[by].__struct_encode_fields__)
    rows: list[list[Any]] = []
    for case in run.cases:
        start = [*map(case.params.get, params), case.variant, run.device_of(case)]
        if by == "case":
            codes = {"findings": [finding.code for finding in case.findings]}
            rows.append([*start, *(codes.get(key, getattr(case, key)) for key in keys)])
        else:
            inner = case.kernels if by == "kernel" else case.convs
            rows += [[*start, *msgspec.structs.astuple(row)] for row in inner]
    return to_csv(_header(params, ["variant", "device", *keys]), rows)


def comparison_csv(result: Comparison) -> str:
    """The matched cases, then the unmatched ones."""
    cases: list[Pair | Unmatched] = [*result.rows, *result.unmatched]
    params = list(dict.fromkeys(name for case in cases for name in case.params))
    fields = dict.fromkeys(Pair.__struct_fields__ + Unmatched.__struct_fields__)
    keys = [key for key in fields if key not in _NESTED]
    rows = ([*map(c.params.get, params), *(getattr(c, key, None) for key in keys)] for c in cases)
    return to_csv(_header(params, keys), rows)


def _header(params: list[str], own: list[str]) -> list[str]:
    return [*(f"param_{name}" if name in own else name for name in params), *own]


def to_csv(header: list[str], rows: Iterable[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in [header, *rows])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = ("x" if value and isinstance(value[0], int) else "; ").join(map(str, value))
    if isinstance(value, str):  # a leading quote stops a spreadsheet from running it as a formula
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return value
