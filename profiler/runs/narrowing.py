"""Works a run's tables out again from its traces, for the work inside one named range."""

from pathlib import Path

from msgspec.structs import replace

from profiler.errors import InputError
from profiler.explain.attribution.modules import module_rows
from profiler.explain.evidence import Evidence
from profiler.explain.explanation import in_range, range_note
from profiler.explain.tables import cpu_op_rows, range_rows
from profiler.runs.records import Case, Run
from profiler.trace.ranges import check_range
from profiler.trace.reader import read_trace
from profiler.trace.steps import select_steps


def narrowed(run: Run, folder: Path, name: str) -> Run:
    """Returns the run with its tables narrowed to the range. A case without it gets empty ones."""
    check_range(name, {row.name for case in run.cases for row in case.ranges})
    cases = [_narrowed(case, run, folder, name) for case in run.cases]
    return replace(run, cases=cases, notes=[*run.notes, range_note(name)])


def _narrowed(case: Case, run: Run, folder: Path, name: str) -> Case:
    memory = case.memory and replace(case.memory, owners=[])
    case = replace(case, primitives=[], fusion=None, memory=memory)
    if all(row.name != name for row in case.ranges):
        return replace(case, kernels=[], convs=[], matmuls=[], roofline=[], modules=[], ranges=[])
    file = folder / Path(case.trace or "trace").name
    try:
        trace = read_trace(file)
    except InputError as error:
        raise InputError(f"--range needs the run's traces. {file}: {error}") from None
    env, steps = run.environment, [range(it.number, it.number + 1) for it in trace.steps]
    whole = Evidence(select_steps(trace, steps), repeats=len(steps), flags=env.flags)
    part = in_range(whole, name)
    if memory and whole.usage:
        memory.owners = whole.usage.memory(only=part.trace).owners
    return replace(
        case,
        kernels=part.kernels if trace.uses_device else cpu_op_rows(part.trace, part.repeats),
        convs=part.convs,
        matmuls=part.matmuls,
        roofline=part.roofline,
        modules=module_rows(part),
        ranges=range_rows(part.trace, part.repeats),
    )
