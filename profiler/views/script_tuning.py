"""What `run --tune` or `run --plan` did in a script, and how to have that again."""

import json
import re
import shlex
from pathlib import PurePath

from profiler import units
from profiler.runs.records import Case, Run
from profiler.runs.tuning import ANY_SIZE, ScriptTuning, TunedModule
from profiler.views.blocks import Block, Code, Column, Line, Table
from profiler.views.tables import Detail
from profiler.views.tuning_page import tuning_blocks


def loader_share(case: Case) -> float:
    """Returns the share of a step that goes to waiting for data."""
    costs_us = [it.cost_us or 0 for it in case.findings if it.code == "input_bound"]
    return sum(costs_us) / (case.mean_us or case.median_us or 1)


def run_command(run: Run, detail: Detail, *options: str) -> str:
    """Returns the command that runs the script with these options, or "" if it is no script."""
    if len(run.notes) < 2:  # A script's command comes before the note on what a step is.
        return ""
    script = detail.script or run.notes[0].removeprefix("python ")
    return f"fuseprof run {shlex.join(options)} {script}"


def plan_path(tuning: ScriptTuning, detail: Detail) -> str | None:
    """Returns the path of the plan, if it made the script faster."""
    is_good = tuning.outcome == "faster" and tuning.plan
    return str(PurePath(detail.folder or "", tuning.plan or "")) if is_good else None


def outcome_text(tuning: ScriptTuning) -> str:
    """Says how the step has changed, and how the script has gone on."""
    if tuning.outcome == "pending":
        return "The search has not ended."
    if tuning.outcome == "planned":
        names = ", ".join(it.name for it in tuning.modules if not it.reason)
        return f"These steps ran with the plan on {names}."
    times = ""
    if tuning.before_us and tuning.after_us:
        step = "The mean step" if tuning.is_mean else "A step"
        gain = tuning.before_us / tuning.after_us
        times = (
            f"{step} takes {units.duration(tuning.after_us)} with the plan, and took "
            f"{units.duration(tuning.before_us)}: {gain:.2f}× as fast. "
        )
    if tuning.outcome == "faster":
        if tuning.data_wait_us:
            wait = units.duration(tuning.data_wait_us)
            times += f"It now waits {wait} for its DataLoader, so load data faster to gain more. "
        return f"{times}The script goes on with the plan."
    return f"{times}The script was left as written, since {tuning.reason}."


def script_tuning_blocks(tuning: ScriptTuning, detail: Detail, in_full: bool) -> list[Block]:
    """Returns each module's result, and the line of Python that applies the plan."""
    rows = [it for it in tuning.modules if it.tuning or not it.reason]
    blocks: list[Block] = [_modules_table(rows)] if any(it.tuning for it in rows) else []
    for module in tuning.modules:
        if module.reason and module.reason not in (tuning.reason or ""):
            blocks.append(Line(f"{module.name} got no plan: {module.reason}."))
        if module.tuning and in_full:
            blocks += tuning_blocks(module.tuning, module.name, detail, summary=False)
        elif module.tuning:
            calls = module.tuning.fallbacks.items()
            blocks += (
                Line(f"{units.plural(n, 'call')} of {module.name} ran {it}.") for it, n in calls
            )
    if tuning.seconds and any(it.tuning for it in rows) and not in_full:
        took = f"The search took {units.rough_time(tuning.seconds)}."
        if tuning.samples:
            took += f" Then {units.plural(tuning.samples, 'step')} were timed with no profiler."
        blocks.append(Line(f"{took} `fuseprof show --by tuning` has each layer and try."))
    if path := plan_path(tuning, detail):
        lines = [_apply_line(it, path) for it in tuning.modules if not it.reason]
        blocks.append(
            Code("\n".join(lines), "To do the same in your own code, after `import profiler`")
        )
    return blocks


def _modules_table(modules: list[TunedModule]) -> Table:
    searches = [it.tuning for it in modules]

    def plan(module: TunedModule) -> str:
        if not module.tuning:
            return "that of its twin"
        way = "single layers, for lack of memory: " if module.tuning.single_layers else ""
        way += "at any size: " * (module.tuning.inputs == ANY_SIZE)
        return way + (", ".join(module.tuning.used) or "none")

    return Table(
        [
            Column(
                "module",
                [f"{it.name} ({it.type})" if it.is_variable else it.name for it in modules],
                "text",
            ),
            Column("for", ["training" if it.training else "inference" for it in modules], "word"),
            Column("before", [units.duration(it.original_us if it else None) for it in searches]),
            Column("after", [units.duration(it.tuned_us if it else None) for it in searches]),
            Column("plan", [*map(plan, modules)], "text"),
        ],
        "One call of each module, timed alone",
    )


def _apply_line(module: TunedModule, path: str) -> str:
    """`apply` finds the module inside any other, so a path may end early."""
    first, *rest = module.name.split(".")
    quoted = json.dumps(path, ensure_ascii=False)
    if not (module.is_variable and first.isidentifier()):
        kind = re.sub(r"\W", "_", module.type)
        return f"profiler.apply(model, {quoted})  # `model` is your {kind}, or holds it."
    for part in rest:
        if not part.isidentifier():
            break
        first += f".{part}"
    return f"profiler.apply({first}, {quoted})"
