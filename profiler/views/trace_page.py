"""The page for one explained trace."""

from profiler.explain.report import DeviceUse, TraceReport
from profiler.views import units
from profiler.views.blocks import Block, Heading, Line
from profiler.views.tables import Detail, alert, rows_table

_FINDINGS_SHOWN = 3


def trace_heading(report: TraceReport) -> list[Block]:
    facts = [
        f"rank {report.rank}" if report.rank is not None else "",
        _steps(report.steps),
        f"GPU time {units.duration(report.device_time_us)}" if report.devices else "",
        "CPU only: these are CPU times" if report.clock == "cpu" else "",
        f"fused: {_some(list(map(str, report.fused)))}" if report.fused else "",
    ]
    blocks: list[Block] = [Heading(report.path)]
    blocks += [Line(text, "plain") for text in [" · ".join(filter(None, facts))] if text]
    return blocks + [Line(_device(device)) for device in report.devices]


def trace_page(report: TraceReport, detail: Detail) -> list[Block]:
    blocks = trace_heading(report)
    if report.rows:
        own = " (own CPU time)" if report.clock == "cpu" else ""
        blocks += rows_table(report.rows, report.by + own, detail)
    else:
        hint = " Try --by op." if report.clock == "cpu" and report.by != "op" else ""
        blocks.append(Line(f"No {report.by} rows to show.{hint}", "plain"))
    blocks += map(Line, report.notes)

    costed = [finding for finding in report.findings if finding.cost_us is not None]
    lesser = costed[_FINDINGS_SHOWN:] if detail.top else []
    blocks += [alert(finding) for finding in report.findings if finding not in lesser]
    if lesser:
        blocks.append(Line(f"Also: {', '.join(f.code for f in lesser)}. --top 0 shows them."))
    return blocks


def _steps(steps: list[int]) -> str:
    if len(steps) > 2 and steps == list(range(steps[0], steps[-1] + 1)):
        return f"steps {steps[0]} to {steps[-1]}"
    return f"step{'s' * (len(steps) > 1)} {_some(list(map(str, steps)))}" if steps else ""


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _device(use: DeviceUse) -> str:
    busy = units.percent(use.busy_us / (use.busy_us + use.idle_us) if use.busy_us else None)
    return (
        f"GPU {use.device}, {use.name or 'unknown card'}: busy {units.duration(use.busy_us)} "
        f"({busy}), idle {units.duration(use.idle_us)}, "
        f"{use.streams} stream{'s' * (use.streams > 1)}"
    )
