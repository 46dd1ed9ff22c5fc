"""What a run's page says in words: the environment, remarks, reasons and warnings."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import inf

from profiler import units
from profiler.explain.findings import Finding
from profiler.runs.records import EAGER, Case, Environment, Run, case_key
from profiler.runs.selection import varying
from profiler.views.blocks import Block, Heading, Line
from profiler.views.tables import Detail, alert

Namer = Callable[[Case], str]


def run_heading(run: Run, live: bool = False) -> tuple[Heading, Line, *tuple[Line, ...]]:
    """Returns the run's title with its fixed parameters, and the lines that go under it."""
    axes = varying([case.params for case in run.cases])
    fixed = {k: v for case in run.cases[:1] for k, v in case.params.items() if k not in axes}
    title = str(fixed.pop(run.scenario, run.scenario))  # A layer's or model's name is a parameter.
    lines = [*map(Line, run.notes)]
    if not run.complete:
        count = f"{len(run.cases)} of {run.planned}" if run.planned else len(run.cases)
        if live:
            lines.append(Line(f"This run is still being measured: {count} cases so far.", "plain"))
        else:
            lines.append(Line(f"This run was interrupted after {count} cases.", "bad"))
    heading = Heading(title, f"{_only_variant(run, axes)} {units.assignments(fixed)}".strip())
    return heading, Line(_environment_line(run)), *lines


def case_namer(run: Run) -> Namer:
    """Returns a function that names a case by what the heading does not already say."""
    axes = varying([case.params for case in run.cases])
    alone = _only_variant(run, axes)

    def name(case: Case) -> str:
        values = units.assignments({key: case.params.get(key, "") for key in axes})
        return values if alone else f"{case.variant} {values}".strip()

    return name


def _only_variant(run: Run, axes: list[str]) -> str:
    variants = {case.variant for case in run.cases}
    return variants.pop() if axes and len(variants) == 1 else ""


def warning_kind(warning: str) -> str:
    """Returns what is left of a warning without its figures."""
    return re.sub(r"[0-9.]+( [nµm]?s\b)?", "", warning)


def case_warnings(run: Run) -> list[str]:
    """Returns each kind of warning once, with the cases that it concerns."""
    kinds = defaultdict(list)
    for case in run.cases:
        for warning in case.warnings:
            kinds[warning_kind(warning)].append((warning, case.variant))
    lines = []
    for found in kinds.values():
        if len(found) > len({variant for _, variant in found}):
            lines.append(f"{len(found)} of {len(run.cases)} cases, such as: {found[0][0]}")
        else:
            for text in dict.fromkeys(text for text, _ in found):
                lines.append(f"{', '.join(v for t, v in found if t == text)}: {text}")
    return lines


def _environment_line(run: Run) -> str:
    env = run.environment
    cards = {case.device_uuid for case in run.cases} - {None}
    nodes = {case.node for case in run.cases} - {None}
    facts = device_facts(env)
    if env.cold:
        facts.append("cold cache")
    if (most := max((len(case.process_medians_us) for case in run.cases), default=0)) > 1:
        least = min(filter(None, (len(case.process_medians_us) for case in run.cases)))
        facts.append(f"{most} processes" if least == most else f"{least} to {most} processes")
    if len(cards) > 1:
        facts.append(f"{len(cards)} cards")
    if len(nodes) > 1:
        facts.append(f"{len(nodes)} nodes")
    return " · ".join(facts)


def device_facts(env: Environment) -> list[str]:
    """Lists the device, the versions and the flags, each in a few words."""
    threads = units.plural(env.threads, "thread")
    on_cpu = ["CPU times, not GPU times", env.device_name, threads, f"torch {env.torch}"]
    on_gpu = [
        env.device_name,
        f"torch {env.torch}",
        env.cudnn and f"cuDNN {env.cudnn}",
        f"TF32 {'on' if env.tf32 else 'off'}",
        "cudnn.benchmark" if env.cudnn_benchmark else None,
        "deterministic" if env.deterministic else None,
    ]
    return list(filter(None, on_gpu if env.on_gpu else on_cpu))


def remarks(run: Run) -> list[Block]:
    """Returns the lines that explain or qualify the table of cases."""
    cases, texts = run.cases, []
    if any(case.steady is False for case in cases):
        texts.append("~ marks a median that stayed noisy.")
    if run.environment.on_gpu:
        texts += dict.fromkeys(
            f"{case.variant} ran on the CPU: {case.device_name}, {run.environment.threads} threads."
            for case in cases
            if case.device == "cpu"
        )
    if len(split := [case for case in cases if case.backward_us is not None]) == 1:
        texts.append(f"forward_backward less forward: {units.duration(split[0].backward_us)}.")
    noted = defaultdict(list)
    for case in cases:
        for note in case.notes:
            noted[note].append(case.variant)
    texts += [f"{', '.join(dict.fromkeys(variants))}: {note}" for note, variants in noted.items()]
    if any((case.device_time_us or 0) > (case.median_us or inf) for case in cases):
        texts.append(
            "GPU time can exceed the median: it is a sum of kernels from other, traced calls. "
            "Tracing lengthens each kernel a little, and kernels that overlap count in full."
        )
    texts += _least_gpu_time(cases) + _unconfirmed_gains(cases)
    proofs: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        proofs[case.variant] += case.proved
    shown = [f"{v} ran {', '.join(dict.fromkeys(names))}" for v, names in proofs.items() if names]
    if shown:
        texts.append(f"Proved by the trace: {'; '.join(shown)}.")
    return [Line(text) for text in texts]


def _unconfirmed_gains(cases: list[Case]) -> list[str]:
    eager = {case.key: case.median_us for case in cases}
    doubted = any(
        (case.median_us or 0) >= (eager.get(case_key(case.params, EAGER)) or inf)
        for case in cases
        if case.tuning and not case.tuning.kept_original
    )
    remark = (
        "A tuned case won its race but is no faster than eager here. The race ran both in turns, "
        "with a warm cache; these medians were taken apart. Measure again before you rely on it."
    )
    return [remark] if doubted else []


def _least_gpu_time(cases: list[Case]) -> list[str]:
    """Names the variant with the quickest kernels, where host time hides that."""
    groups = defaultdict(list)
    for case in cases:
        if case.device_time_us:
            groups[frozenset(case.params.items())].append(case)
    axes, hidden = varying([case.params for case in cases]), []
    for group in groups.values():
        quickest = min(group, key=lambda case: case.median_us or 0)
        least = min(group, key=lambda case: case.device_time_us or 0)
        if (least.device_time_us or 0) < 0.9 * (quickest.device_time_us or 0):
            where = units.assignments({axis: least.params[axis] for axis in axes})
            hidden.append(f"{least.variant} ({where})" if axes else least.variant)
    return [f"Least GPU time, though not the least median: {', '.join(hidden)}."] if hidden else []


def unmeasured(cases: list[Case], name: Namer, detail: Detail) -> list[Block]:
    """Returns one line for each reason why cases have no figures, failures first."""
    groups = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.status):
        if case.status != "ok":
            groups[case.status, case.reason].append(case)
    lines: list[Block] = []
    for (status, reason), group in groups.items():
        names, variants = ", ".join(map(name, group)), dict.fromkeys(c.variant for c in group)
        if len(names) > 100 and len(group) > 1 and detail.top:
            names = f"{len(group)} cases of {', '.join(variants)}"
        lines.append(Line(f"{names} {status}: {reason}", "bad" if status == "failed" else "quiet"))
    shown = lines[: detail.top and 2 * detail.top]
    if len(shown) < len(lines):
        shown.append(Line(f"{len(lines) - len(shown)} more reasons."))
    return shown


def causes_by_cost(cases: list[Case]) -> list[list[tuple[Case, Finding]]]:
    """Groups the findings by cause. The costliest comes first, within a group and among them."""
    found: dict[str, list[tuple[Case, Finding]]] = defaultdict(list)
    every = [(case, finding) for case in cases for finding in case.findings]
    for case, finding in sorted(every, key=lambda pair: -pair[1].rank_us):
        found[finding.code].append((case, finding))
    return [*found.values()]


def findings_by_cause(cases: list[Case], name: Namer, in_full: int = 0) -> list[Block]:
    """Returns one entry for each cause, worded for the case that the verdict is about.

    In a grid that is the costliest case, and otherwise the first. If at most `in_full` other cases
    have the cause, each gets its own words too.
    """
    groups = causes_by_cost(cases)
    if not varying([case.params for case in cases]):
        groups = [sorted(group, key=lambda pair: cases.index(pair[0])) for group in groups]
        groups.sort(key=lambda group: (cases.index(group[0][0]), -group[0][1].rank_us))
    blocks: list[Block] = []
    for (case, finding), *rest in groups:
        others = ", ".join(name(other) for other, _ in rest)
        also = f"{len(rest)} more cases" if len(rest) > 6 or len(others) > 120 else others
        if len(rest) > in_full:
            blocks.append(alert(finding, f"{name(case)}: ", f" Also in {also}."))
            continue
        own = [alert(found, f"{name(other)}: ") for other, found in rest]
        lines = [
            it.message + (f" {it.advice}" if it.advice != finding.advice else "") for it in own
        ]
        blocks.append(replace(alert(finding, f"{name(case)}: "), others=lines))
    return blocks
