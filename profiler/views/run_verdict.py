"""The verdict of a run: of one workload, of a grid of cases, or of a loop."""

import shlex
from math import inf
from pathlib import Path

from profiler.explain.explanation import costliest_layer_command
from profiler.explain.steps.breakdown import mean_parts
from profiler.runs.records import TUNED, Case, Job, Run
from profiler.runs.selection import varying
from profiler.views import units
from profiler.views.blocks import Verdict
from profiler.views.loop_page import slowest_case, step_time_text
from profiler.views.tables import op_label
from profiler.views.verdict import (
    Action,
    Lines,
    action_lines,
    finding_action,
    gpu_lines,
    share_lines,
)

_MIN_GAIN = 0.03
_TUNE_STEP = "fast = profiler.tune(module, *inputs, backward=True)"
# Tuning is advised if convolutions that are this far from the roofline take this much of a step.
_MAX_ROOFLINE_SHARE, _MIN_STEP_SHARE = 0.2, 0.4


def run_verdict(run: Run, folder: str) -> list[Verdict]:
    """Returns the verdict, or nothing if no case was measured."""
    cases = [case for case in run.cases if case.median_us]
    if not cases:
        return []
    show = shlex.join(["fuseprof", "show", folder])
    if run.is_loop:
        return [_loop_verdict(run, show)]
    if varying([case.params for case in cases]):
        return [_grid_verdict(run, cases, show)]
    base = next((case for case in cases if case.variant == run.baseline), cases[0])
    time = f"{units.duration(base.median_us)} under {base.variant}"
    if run.device_of(base) == "cpu":
        time += ", on a CPU"
    elif base.device_time_us:
        time += f"; its kernels take {units.duration(base.device_time_us)}"
    actions = [*_faster_variant(base, cases), *map(finding_action, base.findings)]
    actions.sort(key=lambda action: -(action.worth_us or inf))
    lines = [("Time", time), *_where(base), *action_lines(actions)]
    return [Verdict(lines, _next_command(run, base, show))]


def _loop_verdict(run: Run, show: str) -> Verdict:
    case = slowest_case(run)
    lines = [("Time", step_time_text(run)), *share_lines("Where", mean_parts(case.breakdown))]
    lines += gpu_lines("GPU", case.roofline)
    step_us = case.mean_us or case.median_us or 0
    tuning = _tuning_action(case, step_us)
    actions = sorted(
        [*tuning, *map(finding_action, case.findings)], key=lambda it: -(it.worth_us or inf)
    )
    lines += action_lines(actions) if case.breakdown else []
    if tuning and any(row.pass_ == "backward" for row in case.convs):
        return Verdict(lines, _TUNE_STEP)
    command = costliest_layer_command(case.convs, step_us)
    return Verdict(lines, command or (f"{show} --by kernel" if case.kernels else ""))


def _tuning_action(case: Case, step_us: float) -> list[Action]:
    """Advises tuning if a step's time goes to convolutions that are far from the roofline."""
    slow = [row for row in case.convs if 0 < (row.roofline_share or 0) < _MAX_ROOFLINE_SHARE]
    if not slow or sum(row.total_us for row in slow) < _MIN_STEP_SHARE * step_us:
        return []
    worth_us = sum(row.total_us * (1 - (row.roofline_share or 0)) for row in slow)
    return [Action(f"Tune the slow convolutions: up to {units.duration(worth_us)}", worth_us)]


def _grid_verdict(run: Run, cases: list[Case], show: str) -> Verdict:
    ordered = sorted(cases, key=lambda case: case.median_us or 0)
    slowest = ordered[-1]
    span = " to ".join(units.duration(case.median_us) for case in (ordered[0], slowest))
    lines = [("Time", f"{span}, in {len(cases):,} cases. The command below shows the slowest.")]
    found = sorted((it for case in cases for it in case.findings), key=lambda it: it.cost_us or 0)
    costliest = {finding.code: finding for finding in found}.values()
    actions = map(finding_action, sorted(costliest, key=lambda it: -(it.cost_us or inf)))
    axes = varying([case.params for case in cases])
    picks = [word for axis in axes for word in ("--set", f"{axis}={slowest.params.get(axis)}")]
    return Verdict(lines + action_lines(actions), f"{show} {shlex.join(picks)}")


def _where(case: Case) -> Lines:
    if lines := gpu_lines("Where", case.roofline):
        return lines
    # A CPU has ops in the place of kernels. An older run has only its kernels' roles.
    times_us: dict[str, float] = {}
    for row in case.kernels:
        name = row.role or op_label(row.label)
        name = "convolution" if name == "forward" and row.role else name
        times_us[name] = times_us.get(name, 0) + row.total_us
    return share_lines("Where", times_us)


def _faster_variant(base: Case, cases: list[Case]) -> list[Action]:
    """Names the fastest variant that does the same work, if it gains more than the noise."""
    rivals = [
        case
        for case in cases
        if not (case.tuning and case.tuning.kept_original)
        and (case is base or all(finding.code != "unequal_work" for finding in case.findings))
    ]
    best = min(rivals or [base], key=lambda case: case.median_us or inf)
    before, after = base.median_us or inf, best.median_us or inf
    if before - after <= max(_MIN_GAIN * before, (base.iqr_us or 0) + (best.iqr_us or 0)):
        return []
    # A median that never settled can drift by more than its IQR, so the gain may not be real.
    if base.steady is False or best.steady is False:
        doubt = f"{units.duration(before - after)} faster, but the timing was noisy"
        return [Action(f"Measure {best.variant} again: {doubt}", before - after)]
    gain = f"saves {units.duration(before - after)} ({before / after:.2f}×), as measured"
    return [Action(f"Use {best.variant}: {gain}", before - after)]


def _next_command(run: Run, base: Case, show: str) -> str:
    tuned = [case for case in run.cases if case.variant.startswith(TUNED)]
    for case in tuned:
        if case.tuning and case.tuning.file:
            return f"from {Path(case.tuning.file).stem} import apply"
    if run.job and not tuned:
        return shlex.join([*_command_of(run.job, base), "--tune"])
    if not run.job and "model" in base.params:  # The API measured it.
        is_step = base.params.get("pass", "forward") != "forward"
        return _TUNE_STEP if is_step else "fast = profiler.tune(module, *inputs)"
    return f"{show} --by {'tuning' if tuned else 'module' if base.modules else 'kernel'}"


def _command_of(job: Job, case: Case) -> list[str]:
    """Returns the words of a command that measures this case as the job did."""
    source, settings = job.local_source, job.settings
    if job.kind != "layer" and Path(source).is_relative_to(Path.cwd()):
        source = str(Path(source).relative_to(Path.cwd()))
        source = f"./{source}" if source.startswith("-") else source
    words = ["fuseprof", job.kind, source, *(["--input", job.inputs] if job.inputs else [])]
    for name in case.params if job.sweep else job.values:
        value = case.params.get(name)
        if job.kind == "scenario":
            words += ["--set", f"{name}={value}"]
        else:
            words += ["--backward"] if name == "pass" else [f"--{name}", f"{value}"]
    words += ["--device", settings.device] if settings.device != "auto" else []
    words += ["--threads", str(settings.threads)] if settings.threads else []
    words += [] if settings.tf32 is None else ["--tf32", "on" if settings.tf32 else "off"]
    flags = {
        "--cudnn-benchmark": settings.cudnn_benchmark,
        "--deterministic": settings.deterministic,
    }
    return words + [flag for flag, is_on in flags.items() if is_on]
