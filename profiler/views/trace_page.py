"""The page for one explained trace."""

from msgspec.structs import replace

from profiler import units
from profiler.explain.attribution.modules import ModuleRow
from profiler.explain.explanation import DeviceUse, Explanation, StepExplanation
from profiler.explain.findings import Finding
from profiler.explain.memory.records import MemoryRow
from profiler.explain.steps.breakdown import idle_us, mean_parts, steady_steps
from profiler.views.blocks import Block, Heading, Line, Verdict
from profiler.views.memory_page import memory_lines, owner_blocks, parts_blocks
from profiler.views.module_table import module_list, module_tree
from profiler.views.steps_page import breakdown_blocks
from profiler.views.tables import Detail, alert, rows_table
from profiler.views.verdict import action_lines, finding_action, gpu_lines, share_lines

_FINDINGS_SHOWN = 3


def trace_heading(explained: Explanation) -> list[Block]:
    """Returns the trace's path, the page's unit, the verdict, and a line for each device."""
    per_step = isinstance(explained, StepExplanation)
    unread = any(finding.code == "events_unread" for finding in explained.findings)
    on_host = "these are the host's times" if unread else "CPU only: these are CPU times"
    facts = [
        f"rank {explained.rank}" if explained.rank is not None else "",
        _steps(explained.steps),
        "every figure is for one step" if per_step else "every figure is for the whole trace",
        f"GPU time {units.duration(explained.device_time_us)}" if explained.devices else "",
        on_host if explained.clock == "cpu" else "",
        f"fused: {_some(list(map(str, explained.fused)))}" if explained.fused else "",
    ]
    return [
        Heading(explained.path),
        Line(" · ".join(filter(None, facts)), "plain"),
        _verdict(explained),
        *(Line(_device(use, explained)) for use in explained.devices),
    ]


def page_findings(explained: Explanation) -> list[Finding]:
    """Returns the findings with their costs in the page's unit."""
    if isinstance(explained, StepExplanation):
        return explained.findings
    steps = len(steady_steps(explained.breakdown))
    return [
        replace(it, cost_us=it.cost_us and it.cost_us * steps, per_step=False)
        if it.per_step and it.size_bytes is None
        else it
        for it in explained.findings
    ]


def _verdict(explained: Explanation) -> Verdict:
    parts, per_step = mean_parts(explained.breakdown), isinstance(explained, StepExplanation)
    time = f"{units.duration(explained.total_us)} {'a step' if per_step else 'in all'}"
    time += ", under the profiler"
    if _has_steps(explained) and not per_step:
        time += f"; the mean step is {units.duration(sum(parts.values()))} of it"
    lines = [("Time", time), *share_lines("Where", parts)] if parts else []
    lines += [*gpu_lines("GPU", explained.roofline), *memory_lines(explained.memory)]
    lines += action_lines(finding_action(it, " in all") for it in page_findings(explained))
    table = "roofline" if explained.clock == "gpu" and explained.by != "roofline" else "module"
    if not explained.command and table != explained.by:
        lines.append(("Next", f"`fuseprof trace` on this file, with --by {table}"))
    return Verdict(lines, explained.command or "")


def _has_steps(explained: Explanation) -> bool:
    return any(step.step is not None for step in explained.breakdown)


def trace_page(explained: Explanation, detail: Detail) -> list[Block]:
    """Returns the heading, the table and the findings."""
    blocks = trace_heading(explained)
    if explained.by in ("kernel", "op"):
        blocks += breakdown_blocks(explained.breakdown, explained.mean_step_us)
    if modules := [row for row in explained.rows if isinstance(row, ModuleRow)]:
        by_class = explained.by == "class"
        blocks += (
            module_list(modules, "class", detail) if by_class else module_tree(modules, detail)
        )
    elif explained.by == "memory":
        blocks += parts_blocks(explained.memory) if explained.memory else []
        blocks += owner_blocks([it for it in explained.rows if isinstance(it, MemoryRow)], detail)
    elif rows := [it for it in explained.rows if not isinstance(it, MemoryRow)]:
        own = " (own CPU time)" if explained.clock == "cpu" and explained.by != "range" else ""
        blocks += rows_table(rows, explained.by + own, detail)
    else:
        hint = " Try --by op." if explained.clock == "cpu" and explained.by != "op" else ""
        blocks.append(Line(f"No {explained.by} rows to show.{hint}", "plain"))
    blocks += map(Line, explained.notes)

    findings = page_findings(explained)
    costed = [finding for finding in findings if finding.cost_us is not None]
    lesser = costed[_FINDINGS_SHOWN:] if detail.top else []
    blocks += [alert(finding) for finding in findings if finding not in lesser]
    if lesser:
        blocks.append(Line(f"Also: {', '.join(f.code for f in lesser)}. --top 0 shows them."))
    return blocks


def _steps(steps: list[int]) -> str:
    if len(steps) > 2 and steps == list(range(steps[0], steps[-1] + 1)):
        return f"steps {steps[0]} to {steps[-1]}"
    noun = "steps" if len(steps) > 1 else "step"
    return f"{noun} {_some(list(map(str, steps)))}" if steps else ""


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _device(use: DeviceUse, explained: Explanation) -> str:
    card = f"GPU {use.device}, {use.name or 'unknown card'}: busy {units.duration(use.busy_us)}"
    streams = units.plural(use.streams, "stream")
    parts = mean_parts(explained.breakdown)
    busy_us, idle = use.busy_us, use.idle_us
    if len(explained.devices) == 1 and not explained.steps and any(parts.values()):
        # A GPU is idle before its first event too, as the breakdown shows.
        idle = idle_us(parts)
        busy_us = sum(parts.values()) - idle
        if _has_steps(explained):  # These were found by their updates, and do not cover the trace.
            return f"{card} ({units.percent(busy_us / (busy_us + idle))} of a step), {streams}"
    share = units.percent(busy_us / (busy_us + idle) if busy_us else None)
    return f"{card} ({share}), idle {units.duration(idle)}, {streams}"
