"""The lines of a verdict: where the time goes, the card's limit, and what is worth doing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from profiler import units
from profiler.explain.findings import Finding
from profiler.explain.ops.roofline_table import RooflineRow
from profiler.explain.tables import UNATTRIBUTED
from profiler.views.tables import op_label

Lines = list[tuple[str, str]]

ACTIONS_SHOWN = 3
_LINE_WIDTH = 72  # This much text fits beside a label in 80 columns.
_MAX_NAME = 28
_MIN_KNOWN = 0.5  # With less of the time known, a limit would say little about the whole.
_NEARLY_ALL = 0.95
_MIN_SHARE = 0.03
_ACTIONS = {
    "trace_truncated": "Export the trace again",
    "kernels_lost": "Record the missing kernels",
    "events_unread": "Look at the device in another tool",
    "unequal_work": "Compare equal amounts of work",
    "layout_transposes": "Avoid the layout changes",
    "channel_padding": "Pad the channels once",
    "separate_bias": "Drop or fuse the bias",
    "not_fused": "Fuse the adds and activations",
    "upsampled_input": "Convolve the small image",
    "concatenated_input": "Convolve the parts where they lie",
    "slow_norms": "Take the norms' statistics by channel",
    "no_tensor_cores": "Get onto the tensor cores",
    "native_fallback": "Reach a library's kernel",
    "far_from_roofline": "Find a better kernel",
    "host_bound": "Keep the GPU supplied",
    "input_bound": "Load data faster",
    "pageable_copies": "Copy from pinned memory",
    "host_syncs": "Wait for the GPU less often",
    "recompiles": "Stop recompiles and graph breaks",
    "cudnn_replanning": "Keep to a few shapes",
    "gpu_shared": "Get the card to yourself",
    "slow_python": "Speed up your own function",
    "costly_step": "Lighten the step that comes round",
    "memory_growth": "Let go of earlier steps' tensors",
    "workspace_peak": "Shrink a convolution's workspace",
    "reserved_memory": "Reserve less memory",
    "out_of_memory": "Make room",
}


class Action(NamedTuple):
    """Something to do, and the time that it is worth."""

    text: str
    rank_us: float  # This is infinite for what must be done first.


def finding_action(finding: Finding, unit: str = "") -> Action:
    """Sums a finding up in one line. `unit` is what a cost covers if it is not one step."""
    worth = f"up to {units.duration(finding.cost_us)}{' a step' if finding.per_step else unit}"
    if finding.size_bytes is not None:
        worth = units.size(finding.size_bytes) + " a step" * finding.per_step
    elif finding.cost_us is None:
        worth = "worth unknown"
    what = f"{_ACTIONS.get(finding.code, 'See below')} ({finding.code})"
    return Action(f"{what}: {worth}", finding.rank_us)


def action_lines(actions: Iterable[Action]) -> Lines:
    """Numbers the first few actions."""
    lines = [(f"Do {n}", action.text) for n, action in enumerate(actions, 1)][:ACTIONS_SHOWN]
    return lines or [("Do", "None of the known causes of lost time shows here.")]


def share_lines(label: str, times_us: Mapping[str, float], start: str = "") -> Lines:
    """Lists the largest parts of a total, as far as one line holds them."""
    total_us = sum(times_us.values())
    parts = [
        f"{_short(name)} {units.percent(time_us / total_us)}"
        for name, time_us in Counter(times_us).most_common()
        if time_us > _MIN_SHARE * total_us
    ]
    return [(label, _listed(start, parts))] if parts else []


def gpu_lines(label: str, rows: Sequence[RooflineRow]) -> Lines:
    """Says which ops take the GPU's time, and which of them hold it above the card's limit."""
    times_us, gaps_us = defaultdict[str, float](float), defaultdict[str, float](float)
    for row in rows:
        times_us[op_label(row.name)] += row.total_us
        gaps_us[op_label(row.name)] += row.gap_us
    if set(times_us) <= {UNATTRIBUTED}:
        return []
    lines, known = share_lines(label, times_us), [row for row in rows if row.least_us]
    if (covered := sum(row.share for row in known)) < _MIN_KNOWN:
        return lines
    least_us = sum(row.least_us or 0 for row in known)
    known_us = sum(row.total_us for row in known)
    start = f"{units.percent(least_us / known_us)} of the roofline"
    if covered < _NEARLY_ALL:
        start += f" in the {units.percent(covered)} that has one"
    if least_us > known_us and any(row.cached for row in known):
        return [*lines, ("Limit", f"{start}, served from the cache")]
    gaps = [
        f"{_short(name)} {units.duration(gap_us)}"
        for name, gap_us in Counter(gaps_us).most_common()
        if gap_us > _MIN_SHARE * known_us
    ]
    return [*lines, ("Limit", _listed(f"{start}; the gap: ", gaps) if gaps else start)]


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME else name[: _MAX_NAME - 1] + "…"


def _listed(start: str, items: list[str]) -> str:
    text = start + items[0]
    for item in items[1:]:
        if len(longer := f"{text}, {item}") > _LINE_WIDTH:
            break
        text = longer
    return text
