"""Plotly figures. The page's script gives them their colours, which depend on the theme."""

import html
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil, floor, log10
from typing import Any

from profiler import units
from profiler.explain.memory import records as memory
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.steps import loop
from profiler.explain.steps.breakdown import IDLE, StepBreakdown
from profiler.explain.timeline import Timeline
from profiler.runs.compare.records import Pair
from profiler.runs.records import Case
from profiler.views.compare_page import CANNOT_TELL, row_name, shown_verdict
from profiler.views.html.parts import Chart
from profiler.views.run_remarks import Namer

_MAX_POINTS, _MAX_STEPS = 3000, 40
_PART_COLOURS = {
    loop.DATA: "#e69f00",
    loop.COPIES: "#cc79a7",
    loop.FORWARD: "#56b4e9",
    loop.BACKWARD: "#0072b2",
    loop.OPTIMISER: "#009e73",
    loop.COMMUNICATION: "#8e6bd1",
    loop.SYNCS: "#d55e00",
    loop.COMPILING: "#b8a800",
    loop.OTHER: "#8c6d4f",
    loop.PYTHON: "#8a8f98",
}
_MEMORY_COLOURS = {
    memory.PARAMETERS: "#8e6bd1",
    memory.BUFFERS: "#cc79a7",
    memory.STATE: "#009e73",
    memory.GRAPHS: "#8c6d4f",
    memory.UNCLASSED: "#8a8f98",
    memory.INPUTS: "#e69f00",
    memory.GRADIENTS: "#0072b2",
    memory.ACTIVATIONS: "#56b4e9",
    memory.TEMPORARIES: "#d55e00",
}
_MAX_LABEL, _MAX_DETAIL = 56, 110
_MANY_DECADES = 5
_ROOM = 0.5  # The axis extends this many decades beyond the points.


def spread_chart(cases: Sequence[Case], name: Namer) -> list[Chart]:
    """Draws each case's median as a bar, with its interquartile range and its GPU time."""
    numbers = [number for number, case in enumerate(cases) if case.median_us]
    if not (cases := [cases[number] for number in numbers]):
        return []
    scale, unit = _time_unit(max(case.median_us or 0 for case in cases))
    rows = [*range(len(cases))]
    medians = {
        "type": "bar",
        "orientation": "h",
        "name": "median",
        "x": [(case.median_us or 0) / scale for case in cases],
        "y": rows,
        "customdata": numbers,  # A click leads to the case of this number.
        "error_x": {"array": [case.iqr_us and case.iqr_us / 2 / scale for case in cases]},
        "hovertext": [
            _lines(name(c), f"median {units.duration(c.median_us)}, IQR {units.duration(c.iqr_us)}")
            for c in cases
        ],
    }
    on_gpu = {
        "mode": "markers",
        "name": "GPU time",
        "x": [case.device_time_us and case.device_time_us / scale for case in cases],
        "y": rows,
        "customdata": numbers,
        "marker": {"symbol": "diamond", "size": 9},
        "hovertext": [f"GPU time {units.duration(case.device_time_us)}" for case in cases],
    }
    labels = [_plain(name(case), _MAX_LABEL) for case in cases]
    layout = {
        "height": 100 + 28 * len(cases),
        "xaxis": _axis(f"one call, {unit}"),
        "yaxis": {
            "tickvals": rows,
            "ticktext": labels,
            "autorange": "reversed",
            "showgrid": False,
            "automargin": True,
        },
    }
    traces = [medians, on_gpu] if any(case.device_time_us for case in cases) else [medians]
    note = (
        "Click a bar for its kernels. A whisker is as wide as the interquartile range. A case of "
        "under 5 samples has none."
    )
    return [Chart("figure", {"data": traces, "layout": layout}, "", note)]


def steps_chart(steps: Sequence[StepBreakdown]) -> list[Chart]:
    """Draws each step as a bar that is made of its parts. The GPU's idle time is hatched."""
    if not (shown := steps[:_MAX_STEPS]):
        return []
    scale, unit = _time_unit(max(step.total_us for step in shown))
    names = sorted({name for step in shown for name in step.parts}, key=_part_order)
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _plain(name, _MAX_LABEL),
            "x": [step.parts.get(name, 0) / scale for step in shown],
            "y": [*range(len(shown))],
            "marker": {
                "color": _PART_COLOURS[_activity(name)],
                "pattern": {"shape": "/" if name.startswith(IDLE) else ""},
            },
            "hovertext": [_lines(name, units.duration(it.parts.get(name, 0))) for it in shown],
        }
        for name in names
    ]
    labels = ["the trace" if step.step is None else f"step {step.step}" for step in shown]
    layout = {
        "height": 150 + 26 * len(shown),
        "barmode": "stack",
        "legend": {"traceorder": "normal"},
        "xaxis": _axis(unit),
        "yaxis": {
            "tickvals": [*range(len(shown))],
            "ticktext": labels,
            "autorange": "reversed",
            "showgrid": False,
            "automargin": True,
        },
    }
    note = f"These are the first {_MAX_STEPS} steps. " if len(steps) > len(shown) else ""
    if any(name.startswith(IDLE) for name in names):
        note += "In a hatched part the GPU is idle, and the colour says what the host does."
    return [Chart("figure", {"data": bars, "layout": layout}, "", note)]


def _part_order(name: str) -> tuple[bool, int]:
    return name.startswith(IDLE), [*_PART_COLOURS].index(_activity(name))


def _activity(part: str) -> str:
    """A run from a later release may have parts that this one has no colour for."""
    name = part.removeprefix(IDLE)
    return name if name in _PART_COLOURS else loop.OTHER


def roofline_chart(rows: Iterable[tuple[str, str, ConvRow]]) -> list[Chart]:
    """Draws each conv row, which comes with the names of its series and its case."""
    rated = sorted(
        (it for it in rows if _are_rates(it[2].tflops, it[2].gbps)), key=lambda it: -it[2].total_us
    )
    if not (shown := rated[:_MAX_POINTS]):
        return []
    series: dict[str, list[tuple[float, float, float, str]]] = defaultdict(list)
    for group, case, row in shown:
        assert row.tflops and row.gbps
        text = _lines(
            case,
            f"{row.shapes}, {row.pass_}",
            f"{units.number(row.tflops)} TFLOP/s, {units.number(row.gbps)} GB/s",
            f"{units.percent(row.roofline_share)} of the roofline",
            f"{units.duration(row.total_us)} in all",
        )
        size = 7 + 11 * abs(row.total_us / (shown[0][2].total_us or 1)) ** 0.5
        series[group].append((1e3 * row.tflops / row.gbps, row.tflops, round(size), text))
    peaks = {(row.peak_gbps or 0, row.peak_tflops or 0) for *_, row in shown}
    roofs = [pair for pair in peaks if _are_rates(*pair)]
    xs = [point[0] for points in series.values() for point in points]
    xs += [1e3 * tflops / gbps for gbps, tflops in roofs]
    left, right = _log_range(xs)
    traces: list[dict[str, Any]] = [
        {
            "mode": "lines",
            "name": f"roof: {units.number(gbps)} GB/s, {units.number(tflops)} TFLOP/s",
            "x": [10**left, 1e3 * tflops / gbps, 10**right],
            "y": [10**left * gbps / 1e3, tflops, tflops],
            "hoverinfo": "skip",
        }
        for gbps, tflops in sorted(roofs)
    ]
    for group, points in sorted(series.items()):
        x, y, sizes, texts = zip(*points, strict=True)
        marks = {"mode": "markers", "marker": {"size": sizes, "opacity": 0.75}, "hovertext": texts}
        traces.append({"name": _plain(group, _MAX_LABEL), "x": x, "y": y} | marks)
    ys = [y for each in traces for y in each["y"]]
    layout = {
        "height": 420,
        "xaxis": _log_axis("FLOP for each byte that must move", xs),
        "yaxis": _log_axis("TFLOP/s", ys),
    }
    notes = ["A point is one convolution, helper kernels included. A larger one takes more time."]
    if not roofs:
        notes.append("No peaks are known for this device, so there is no roof.")
    if len(shown) < len(rated):
        notes.append(f"These are the {len(shown):,} costliest of {len(rated):,}.")
    return [Chart("figure", {"data": traces, "layout": layout}, "", " ".join(notes))]


def ratio_chart(rows: Sequence[Pair]) -> Chart:
    """Draws B ÷ A against the time in A."""
    traces = []
    for verdict in ("same", "slower", "faster", CANNOT_TELL):
        pairs = [row for row in rows[:_MAX_POINTS] if shown_verdict(row) == verdict]
        texts = [
            _lines(
                row_name(row),
                f"{units.duration(row.a_us)} → {units.duration(row.b_us)}",
            )
            for row in pairs
        ]
        points = {"x": [row.a_us for row in pairs], "y": [row.ratio for row in pairs]}
        traces.append({"mode": "markers", "name": verdict, "hovertext": texts} | points)
    times = [row.a_us for row in rows[:_MAX_POINTS] if _are_rates(row.a_us)] or [1]
    level = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
    layout = {
        "height": 340,
        "xaxis": _log_axis("time in A, µs", times),
        "yaxis": _axis("B ÷ A"),
        "shapes": [level | {"line": {"color": "gray", "width": 1}}],
    }
    note = f"The first {_MAX_POINTS:,} rows." if len(rows) > _MAX_POINTS else ""
    return Chart("figure", {"data": traces, "layout": layout}, "", note)


def timeline_chart(timeline: Timeline, caption: str = "") -> list[Chart]:
    """Returns the data from which the page's script draws the timeline."""
    if not timeline.tracks:
        return []
    data = {
        "end": max(timeline.end, 1),
        "tracks": [(_plain(track.title, _MAX_LABEL), track.spans) for track in timeline.tracks],
        "names": [
            (_plain(name.label, _MAX_DETAIL), _plain(name.detail, _MAX_DETAIL), name.kind)
            for name in timeline.names
        ],
        "owners": [(conv, path and units.printable(path)) for conv, path in timeline.owners],
    }
    notes = [
        "This trace marks no steps." if timeline.step is None else f"Step {timeline.step}.",
        "Drag to zoom, and double-click to see it all. The profiler slows the host, so gaps are "
        "wider here than without it.",
    ]
    if timeline.cut_short:
        notes.append(f"Only the first {units.duration(timeline.end / 1e3)} fit in this page.")
    if count := timeline.left_out:
        notes.append(f"{count:,} events of further levels, threads or streams are left out.")
    return [Chart("timeline", data, caption, " ".join(notes))]


def memory_chart(timeline: Timeline) -> list[Chart]:
    """Draws the parts of the memory on top of each other, along the timeline's axis."""
    if not (timeline.tracks and (curve := timeline.memory)):
        return []
    scale, unit = (1e6, "ms") if timeline.end >= 1e6 else (1e3, "µs")  # The timeline has the same.
    times = [time / scale for time in curve.times]
    totals = [*map(sum, zip(*curve.parts.values(), strict=True))]
    areas: list[dict[str, Any]] = [
        {
            "name": name,
            "x": times,
            "y": [size / 1e6 for size in sizes],
            "stackgroup": "memory",
            "line": {"shape": "hv", "width": 0},
            "fillcolor": _MEMORY_COLOURS[name],
            "hovertemplate": "%{y:,.3~r} MB",
        }
        for name, sizes in curve.parts.items()
    ]
    peak = max(totals, default=0)
    mark = {"name": f"the most here: {units.size(peak)}", "mode": "markers", "hoverinfo": "skip"}
    place = {"x": [times[totals.index(peak)]], "y": [peak / 1e6]} if totals else {}
    layout = {
        "height": 300,
        "hovermode": "x unified",
        "legend": {"traceorder": "normal"},
        "xaxis": _axis(unit, range=[0, max(timeline.end, 1) / scale]),
        "yaxis": _axis(_plain(f"MB on {curve.device}", _MAX_LABEL), fixedrange=True),
    }
    marker = {"marker": {"symbol": "triangle-down", "size": 11, "color": "#b3261e"}}
    note = "Memory changes when the host allocates, which can be well before a kernel runs."
    return [Chart("memory", {"data": [*areas, mark | place | marker], "layout": layout}, "", note)]


def _are_rates(*values: float | None) -> bool:
    """Whether a logarithmic axis has a place for them."""
    return all(value and 1e-30 < value < 1e30 for value in values)


def _log_range(values: Sequence[float]) -> list[float]:
    """Returns a logarithmic axis's range. It spans a decade or more, and so always has ticks."""
    return [log10(min(values)) - _ROOM, log10(max(values)) + _ROOM]


def _log_axis(title: str, values: Sequence[float]) -> dict[str, object]:
    """Returns a logarithmic axis, with ticks at 1, 2 and 5, or only at 1 over many decades."""
    low, high = _log_range(values)
    steps = (1, 2, 5) if high - low < _MANY_DECADES else (1,)
    ticks = [step * 10.0**power for power in range(floor(low), ceil(high)) for step in steps]
    labels = [f"{tick:,.0f}" if tick >= 1 else f"{tick:g}" for tick in ticks]
    return _axis(title, range=[low, high], type="log", tickvals=ticks, ticktext=labels)


def _axis(title: str, **more: object) -> dict[str, object]:
    return {"title": {"text": title}, **more}


def _time_unit(longest_us: float) -> tuple[float, str]:
    return (1e6, "s") if longest_us >= 1e6 else (1e3, "ms") if longest_us >= 1e3 else (1, "µs")


def _lines(*texts: str) -> str:
    return "<br>".join(_plain(text, _MAX_DETAIL) for text in texts if text)


def _plain(text: str, longest: int) -> str:
    """Shortens and escapes text, since Plotly would read tags and links in it."""
    text = units.printable(text)
    return html.escape(text if len(text) <= longest else f"{text[: longest - 1]}…", quote=False)
