"""Times a case again in further processes, since each process has a speed of its own."""

from statistics import median

from msgspec.structs import replace

from profiler import units
from profiler.explain.findings import costliest_first
from profiler.explain.findings.host import host_bound_at
from profiler.runs.records import Case, Run
from profiler.views.run_remarks import warning_kind

# By default a CPU case gets the first number of processes, and the second while they disagree.
_CPU_PROCESSES, _MAX_CPU_PROCESSES = 3, 5
_AGREEMENT = 1.05  # Processes agree if the slowest takes at most this many times the fastest.
_DISAGREEMENT = "Its processes disagree"


def max_processes(run: Run) -> int:
    """Returns the most processes that any case of the run may need."""
    assert run.job
    default = 1 if run.environment.on_gpu or run.job.sweep else _MAX_CPU_PROCESSES
    return run.job.settings.processes or default


def needs_repeat(run: Run, case: Case) -> bool:
    """Returns whether a measured case should be timed in one more process."""
    assert run.job
    count = len(case.process_medians_us)
    if not 0 < count < max_processes(run):
        return False
    return bool(run.job.settings.processes) or count < _CPU_PROCESSES or not _agree(case)


def add_repeat(case: Case, repeat: Case) -> None:
    """Adds another process's timing to a case, whose median becomes that of the processes."""
    if repeat.status != "ok":
        warning = f"It could not be timed in another process: {repeat.reason}."
        case.warnings = list(dict.fromkeys([*case.warnings, warning]))
        return
    assert case.median_us
    before_us = case.median_us
    case.process_medians_us = medians = case.process_medians_us + repeat.process_medians_us
    case.median_us = median(medians)
    case.iqr_us = case.iqr_us and case.iqr_us * case.median_us / before_us
    case.cpu_wait_shares = case.cpu_wait_shares + repeat.cpu_wait_shares
    case.gpu_shared = case.gpu_shared or repeat.gpu_shared
    warnings = [warning for warning in case.warnings if not warning.startswith(_DISAGREEMENT)]
    # The first process's figures stand for the timing within one, so a repeat's are left out.
    known = {*map(warning_kind, warnings)}
    case.warnings = warnings + [
        warning
        for warning in repeat.warnings
        if warning_kind(warning) not in known and "--max-time" not in warning
    ]
    if not _agree(case):
        case.steady = False
        case.warnings.append(
            f"{_DISAGREEMENT}: their medians go from {units.duration(min(medians))} to "
            f"{units.duration(max(medians))}. Raise --processes, or use a quieter machine."
        )
    if case.median_us < before_us:  # No cost may stay above the time that it is part of.
        scale = case.median_us / before_us
        case.findings = [
            it
            if it.code == "host_bound"
            else replace(it, cost_us=it.cost_us and it.cost_us * scale)
            for it in case.findings
        ]
    _update_host_bound(case, before_us)


def _agree(case: Case) -> bool:
    return max(case.process_medians_us) <= _AGREEMENT * min(case.process_medians_us)


def _update_host_bound(case: Case, before_us: float) -> None:
    """This is the one finding that depends on the median."""
    if not (case.device_time_us and case.median_us):
        return
    others = [finding for finding in case.findings if finding.code != "host_bound"]
    idle = [finding.cost_us or 0 for finding in case.findings if finding.code == "host_bound"]
    busy_us = before_us - idle[0] if idle else case.device_time_us
    graphed = case.variant == "cuda_graph" or bool(
        case.tuning and "cuda_graph" in case.tuning.rewrites
    )
    found = host_bound_at(case.median_us, busy_us, graphed)
    case.findings = costliest_first([*others, found] if found else others)
