"""The page for the steps of a user's loop: the time, where it goes, why, and what to do next."""

from dataclasses import replace

from profiler import units
from profiler.runs.records import COSTLY_STEP, ONE_TOKEN, Case, Run
from profiler.views.blocks import Block, Code, Column, Heading, Line, Table
from profiler.views.module_table import module_list
from profiler.views.steps_page import breakdown_blocks
from profiler.views.tables import Detail, alert

_FINDINGS_SHOWN, _LAYERS_SHOWN, _MODULES_SHOWN = 3, 3, 3
_UNEVEN = 1.1  # A mean this far above the median is worth showing.
_MIN_LAYER_SHARE = 0.01


def loop_summary(run: Run, detail: Detail) -> list[Block]:
    """Returns the summary. Of several ranks, it explains the slowest."""
    case = slowest_case(run)
    blocks = rank_blocks(run)
    for title, each, mean_us in kinds_of_step(run):
        blocks += [*title, *breakdown_blocks(each.breakdown, mean_us)]
        shown = each.findings[: _FINDINGS_SHOWN if detail.top else None]
        blocks += map(alert, shown)
        if rest := ", ".join(finding.code for finding in each.findings[len(shown) :]):
            blocks.append(Line(f"Also: {rest}. show --top 0 has them."))
        if each.modules:
            brief = replace(detail, top=_MODULES_SHOWN, brief=True)
            blocks += module_list(each.modules, "module", brief, "The costliest modules")
        blocks += layer_blocks(each)
    if case.kernels:
        others = ", `--by module`" * bool(case.modules) + ", `--by memory`" * bool(case.memory)
        blocks.append(
            Line(f"`fuseprof show --by kernel`{others} and `--by conv` have the whole tables.")
        )
    return blocks


def kinds_of_step(run: Run) -> list[tuple[list[Block], Case, float | None]]:
    """Returns the slowest rank's usual and costly step, each with its title and its own mean."""
    case = slowest_case(run)
    if not ((costly := costly_case(run, case)) and costly.period and case.mean_us):
        return [([], case, case.mean_us)]
    usual_us = (case.mean_us * costly.period - (costly.median_us or 0)) / (costly.period - 1)
    return [
        ([Heading("The usual step")], case, usual_us),
        ([Heading("The costly step", f"one in {costly.period}")], costly, costly.mean_us),
    ]


def slowest_case(run: Run) -> Case:
    """Returns the case of the slowest rank, or the first if that one has been left out."""
    ranked = (case for case in run.cases if case.params.get("rank") == run.slowest_rank)
    return next(ranked, run.cases[0])


def costly_case(run: Run, usual: Case) -> Case | None:
    """Returns the costly step that comes round between a rank's usual ones, if there is one."""
    same_rank = (case for case in run.cases if case.params == usual.params and case is not usual)
    return next((case for case in same_rank if case.variant == COSTLY_STEP), None)


def _ranks(run: Run) -> list[Case]:
    return [case for case in run.cases if case.status == "ok" and case.variant != COSTLY_STEP]


def step_time_text(run: Run) -> str:
    """Says how long a step takes and, among several ranks, which is the slowest."""
    case, cases = slowest_case(run), _ranks(run)
    how = "with no profiler" if case.mean_us else "under the profiler"
    step = "A step is one token, and" if any(ONE_TOKEN in it for it in run.notes) else "A step"
    step = "The costly step" if case.period else step
    text = (
        f"{step} takes {units.duration(case.median_us)}: the median of "
        f"{units.plural(case.samples or 0, 'step')} {how}."
    )
    if costly := costly_case(run, case):
        times = map(units.duration, (costly.median_us, case.mean_us))
        text += " One in {} takes {}, so the mean is {}.".format(costly.period, *times)
    elif case.mean_us and case.mean_us > _UNEVEN * (case.median_us or 0):
        text += f" Some take much longer, so the mean is {units.duration(case.mean_us)}."
    if len(cases) < 2:
        return text
    waited = all(each.communication_us for each in cases)
    why = ": it waits least for the others" if waited else ""
    return f"{text} Rank {run.slowest_rank} is the slowest{why}."


def rank_blocks(run: Run) -> list[Block]:
    """Returns a table of the ranks, if there are several."""
    if len(cases := _ranks(run)) < 2:
        return []
    table = Table(
        [
            Column("rank", [str(each.params.get("rank")) for each in cases]),
            Column("step", [units.duration(each.median_us) for each in cases]),
            Column("communication", [units.duration(each.communication_us) for each in cases]),
            Column(
                "first finding",
                [it.findings[0].code if it.findings else "" for it in cases],
                "word",
            ),
        ]
    )
    return [table]


def layer_blocks(case: Case) -> list[Block]:
    """Returns the costliest convolutions, each with the command that measures and tunes it."""
    step_us = case.mean_us or case.median_us or 0
    rows = [row for row in case.convs if row.command and row.total_us >= _MIN_LAYER_SHARE * step_us]
    if not (rows := sorted(rows, key=lambda row: -row.total_us)[:_LAYERS_SHOWN]):
        return []
    table = Table(
        [
            Column("", [str(number) for number in range(1, len(rows) + 1)]),
            Column("convolution", [str(row.shapes) for row in rows], "text"),
            Column("pass", [row.pass_ for row in rows], "word"),
            Column("calls", [units.count(row.calls) for row in rows], spare=1),
            Column("a step", [units.duration(row.total_us) for row in rows]),
        ],
        "The costliest layers",
        convs=[row.key for row in rows],
    )
    commands = "\n".join(f"{n:<2} {row.command}" for n, row in enumerate(rows, 1))
    return [table, Code(commands, "To measure each alone", True)]
