"""The verdict of a run: of one workload, of a grid of cases, or of a loop."""

import shlex
from math import inf
from pathlib import Path

from msgspec.structs import replace

from profiler import units
from profiler.explain.explanation import costliest_layer_command
from profiler.explain.ops.conv_table import ConvRow
from profiler.explain.steps.breakdown import IDLE, mean_parts
from profiler.explain.steps.loop import BACKWARD, FORWARD
from profiler.runs.records import TUNED, Case, Job, Run
from profiler.runs.relations import unequal
from profiler.runs.selection import varying
from profiler.runs.tuning import ScriptTuning
from profiler.views.blocks import Verdict
from profiler.views.case_table import leads, noise_us, rivals
from profiler.views.loop_page import costly_case, slowest_case, step_time_text
from profiler.views.memory_page import memory_lines
from profiler.views.run_remarks import causes_by_cost
from profiler.views.script_tuning import loader_share, outcome_text, plan_path, run_command
from profiler.views.tables import Detail, op_label
from profiler.views.verdict import (
    Action,
    Lines,
    action_lines,
    finding_action,
    gpu_lines,
    share_lines,
)

_MIN_GAIN, _MAX_DRIFT, _DRIFT_IN_SPREADS = 0.03, 0.5, 3
_TUNE_STEP = "fast = profiler.tune(module, *inputs, backward=True)"
# Tuning is advised if convolutions that are this far from the roofline take this much of a step.
_MAX_ROOFLINE_SHARE, _MIN_STEP_SHARE = 0.2, 0.4
_MIN_MODEL_SHARE = 0.5  # In a script, it is also advised if the two passes take this much.
_MAX_LOADER_SHARE = 0.3  # It is never advised for a loop that waits this long for its data.


def run_verdict(run: Run, detail: Detail) -> list[Verdict]:
    """Returns the verdict, or nothing if no case was measured."""
    cases = [case for case in run.cases if case.median_us]
    if not cases:
        return []
    folder = detail.folder
    show = folder and shlex.join(
        ["fuseprof", "show", f"./{folder}" if folder[0] == "-" else folder]
    )
    if run.is_loop:
        return [_loop_verdict(run, detail, show)]
    base = case_in_verdict(run)
    if varying([case.params for case in cases]):
        return [_grid_verdict(cases, base, show)]
    time = f"{units.duration(base.median_us)} under {base.variant}"
    if run.device_of(base) == "cpu":
        time += ", on a CPU"
    elif base.device_time_us:
        time += f"; its kernels take {units.duration(base.device_time_us)}"
    actions = [*_faster_variant(base, cases), *map(finding_action, base.findings)]
    actions.sort(key=lambda action: -action.rank_us)
    lines = [("Time", time), *_where(base), *action_lines(actions)]
    return [Verdict(lines, _next_command(run, base, show))]


def case_in_verdict(run: Run) -> Case:
    """Returns the case that the verdict names: the slowest rank or case, or else the baseline."""
    cases = [case for case in run.cases if case.median_us] or run.cases
    if run.is_loop:
        return slowest_case(run)
    if varying([case.params for case in cases]):
        return max(cases, key=lambda case: case.median_us or 0)
    return next((case for case in cases if case.variant == run.baseline), cases[0])


def _loop_verdict(run: Run, detail: Detail, show: str | None) -> Verdict:
    case = slowest_case(run)
    step_us, parts = case.mean_us or case.median_us or 0, mean_parts(case.breakdown)
    convs, roofline = case.convs, case.roofline
    if (costly := costly_case(run, case)) and costly.period:  # The verdict is about the mean step.
        share, own = 1 / costly.period, mean_parts(costly.breakdown)
        parts = {it: (1 - share) * parts.get(it, 0) + share * own.get(it, 0) for it in parts | own}
        convs = [*_weighted(convs, 1 - share), *_weighted(costly.convs, share)]
        roofline = []
    lines = [("Time", step_time_text(run)), *share_lines("Where", parts)]
    lines += [*gpu_lines("GPU", roofline), *memory_lines(case.memory)]
    may_tune = loader_share(case) < _MAX_LOADER_SHARE and not run.tuning
    tuning = _tuning_action(convs, step_us) if may_tune else []
    tune_script = run_command(run, detail, "--tune")
    if may_tune and tune_script and convs and not tuning:
        tuning = _model_action(parts)
    actions = sorted([*map(finding_action, case.findings), *tuning], key=lambda it: -it.rank_us)
    lines += action_lines(actions) if case.breakdown and (actions or not run.tuning) else []
    command = f"{show} --by kernel" if show and case.kernels else ""
    if run.tuning:
        return tuned_verdict(run, run.tuning, detail, lines)
    if tuning and (tune_script or any(row.pass_ == "backward" for row in convs)):
        return Verdict(lines, tune_script or _TUNE_STEP)
    return Verdict(lines, (may_tune and costliest_layer_command(convs, step_us)) or command)


def tuned_verdict(run: Run, tuning: ScriptTuning, detail: Detail, lines: Lines) -> Verdict:
    """Adds to these lines what tuning did in a script, and the command that runs it so again."""
    path = plan_path(tuning, detail)
    command = run_command(run, detail, "--plan", path) if path else ""
    return Verdict([*lines, ("Tuned", outcome_text(tuning))], command)


def _model_action(parts: dict[str, float]) -> list[Action]:
    """A plan also helps where the GPU waits for the host to launch the model's kernels."""
    in_model = sum(
        us for name, us in parts.items() if name.removeprefix(IDLE) in (FORWARD, BACKWARD)
    )
    if (share := in_model / (sum(parts.values()) or 1)) < _MIN_MODEL_SHARE:
        return []
    return [Action(f"Tune the model, which holds {units.percent(share)} of the step", inf)]


def _weighted(convs: list[ConvRow], share: float) -> list[ConvRow]:
    return [replace(row, total_us=row.total_us * share) for row in convs]


def _tuning_action(convs: list[ConvRow], step_us: float) -> list[Action]:
    """Advises tuning if a step's time goes to convolutions that are far from the roofline."""
    slow = [row for row in convs if 0 < (row.roofline_share or 0) < _MAX_ROOFLINE_SHARE]
    if not slow or sum(row.total_us for row in slow) < _MIN_STEP_SHARE * step_us:
        return []
    worth_us = sum(row.total_us * (1 - (row.roofline_share or 0)) for row in slow)
    worth_us *= min(step_us / sum(row.total_us for row in convs), 1)  # Streams can overlap.
    return [
        Action(f"Tune the slow convolutions: up to {units.duration(worth_us)} a step", worth_us)
    ]


def _grid_verdict(cases: list[Case], slowest: Case, show: str | None) -> Verdict:
    axes = varying([case.params for case in cases])
    least_us = min(case.median_us or 0 for case in cases)
    span = " to ".join(map(units.duration, (least_us, slowest.median_us)))
    values = {axis: slowest.params.get(axis, "") for axis in axes}
    which = (
        "command below shows the slowest" if show else f"slowest has {units.assignments(values)}"
    )
    time = f"{span}, in {len(cases):,} cases. The {which}."
    actions = [finding_action(group[0][1]) for group in causes_by_cost(cases)]
    picks = shlex.join(word for axis in axes for word in ("--set", f"{axis}={values[axis]}"))
    return Verdict([("Time", time), *action_lines(actions)], f"{show} {picks}" if show else "")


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
    best = next(
        (it for it in rivals(cases) if not unequal(it.flops, base.flops) or it.tuning), base
    )
    before, after = base.median_us or inf, best.median_us or inf
    if before - after <= _MIN_GAIN * before or not leads(best, base):
        return []
    # A median that never settled can drift by more than its spread, but not by a large factor.
    drift_us = max(_MAX_DRIFT * after, _DRIFT_IN_SPREADS * (noise_us(base) + noise_us(best)))
    if False in (base.steady, best.steady) and before - after < min(drift_us, after):
        doubt = f"{units.duration(before - after)} faster, but the timing was noisy"
        return [Action(f"Measure {best.variant} again: {doubt}", before - after)]
    gain = f"saves {units.duration(before - after)} ({before / after:.2f}×), as measured"
    return [Action(f"Use {best.variant}: {gain}", before - after)]


def _next_command(run: Run, base: Case, show: str | None) -> str:
    tuned = [case for case in run.cases if case.variant.startswith(TUNED)]
    for case in tuned:
        if case.tuning and case.tuning.file:
            return f"from {Path(case.tuning.file).stem} import apply"
    if run.job and not tuned:
        return shlex.join([*_command_of(run.job, base), "--tune"])
    if not run.job and "model" in base.params:  # The API measured it.
        is_step = base.params.get("pass", "forward") != "forward"
        return _TUNE_STEP if is_step else "fast = profiler.tune(module, *inputs)"
    table = "tuning" if tuned else "module" if base.modules else "kernel"
    return f"{show} --by {table}" if show else ""


def _command_of(job: Job, case: Case) -> list[str]:
    """Returns the words of a command that measures this case as the job did."""
    source, settings = job.local_source, job.settings
    if job.kind != "layer" and Path(source).is_relative_to(Path.cwd()):
        source = str(Path(source).relative_to(Path.cwd()))
        source = f"./{source}" if source.startswith("-") else source
    words = ["fuseprof", job.kind, source, *(["--input", job.inputs] if job.inputs else [])]
    words += ["--method", job.method] if job.method else []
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
