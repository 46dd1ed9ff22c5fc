"""The commands that measure."""

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from profiler.cli.options import Measuring, Running, Showing, Values, Variants, parse_values, split
from profiler.cli.output import complain, remark, stderr
from profiler.cli.runs import print_run
from profiler.errors import InputError
from profiler.runs.classic import layout_for
from profiler.runs.folder import RUN_FILE, find_run, load_run
from profiler.runs.records import Job, Params, Settings
from profiler.views.progress import progress
from profiler.workload.input_text import parse_inputs
from profiler.workload.layer_text import parse_layers
from profiler.workload.loading import portable_source
from profiler.workload.model_source import portable_model

Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="SHAPE[:DTYPE]…", help="Such as 16x64x56x56 or 1x128:int64."),
]
MoreInputs = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]


def scenario(
    source: Annotated[
        str | None, typer.Argument(metavar="NAME|FILE.py", help="See `fuseprof list`.")
    ] = None,
    values: Values = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="The whole grid; --set narrows it.")
    ] = False,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Finish a run that was cut short.")
    ] = None,
    variants: Variants = "",
    *,
    measuring: Measuring,
    showing: Showing,
) -> None:
    """Measure a scenario under each variant, and explain it."""
    if not (source or resume):
        raise InputError("Name a scenario (see `fuseprof list`), or a run with --resume.")
    job = Job(
        source=portable_source(source) if source else "",
        values=parse_values(values),
        sweep=sweep,
        variants=split(variants),
        settings=measuring.settings(showing.graph),
    )
    _measure(job, resume, measuring, showing)


def layer(
    text: Annotated[
        str, typer.Argument(metavar="LAYER", help="Such as 'Conv2d(3, 8, 3), ReLU()'.")
    ],
    inputs: Inputs = None,
    more: MoreInputs = None,
    variants: Variants = "",
    *,
    running: Running,
    measuring: Measuring,
    showing: Showing,
) -> None:
    """Measure a layer or a chain of them, as print(model) writes it."""
    parse_layers(text)  # a mistake need not wait for torch to load
    job = Job(kind="layer", source=text, inputs=_inputs(inputs, more), variants=split(variants))
    _measure_own(job, running, measuring, showing)


def model(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A TorchScript or .pt2 file, FILE.py:NAME, or a torchvision or timm name.",
        ),
    ],
    inputs: Inputs = None,
    more: MoreInputs = None,
    variants: Variants = "",
    *,
    running: Running,
    measuring: Measuring,
    showing: Showing,
) -> None:
    """Measure a model, module by module. Loading it runs its code."""
    source = portable_model(source)
    job = Job(kind="model", source=source, inputs=_inputs(inputs, more), variants=split(variants))
    _measure_own(job, running, measuring, showing)


def _inputs(flagged: list[str] | None, more: list[str] | None) -> str:
    """`--input A B` leaves B among the arguments."""
    if more and len(flagged or ()) != 1:
        raise InputError(
            f"{more[0][:80]!r} stands alone. Put --input before each shape, and a layer in quotes."
        )
    return " ".join(map(str, parse_inputs(" ".join([*(flagged or ()), *(more or ())]))))


def _measure_own(job: Job, running: Running, measuring: Measuring, showing: Showing) -> None:
    if measuring.tune and running.backward:
        raise InputError("Tuning is for inference only. Leave out --tune or --backward.")
    job = replace(job, values=running.values(), settings=measuring.settings(showing.graph))
    _measure(job, None, measuring, showing)


def _measure(job: Job, resume: Path | None, measuring: Measuring, showing: Showing) -> None:
    from profiler.measure import manager  # the commands that only read start sooner without it

    if os.name != "posix":
        raise InputError("Measuring needs Linux or macOS. On Windows, run it under WSL.")
    placement = measuring.placement()

    def approve(sets: list[Params]) -> None:
        if showing.format == "classic":
            layout_for(sets[0])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress(stderr) as on_progress:
        watcher = manager.Watcher(on_progress, lambda text: complain("warning", text), approve)
        if resume:
            folder, job = _to_resume(resume, job, measuring.out)
            measured = manager.resume(folder, job, placement, watcher)
        else:
            measured = manager.measure(job, measuring.out, placement, watcher)
    run = measured.run
    try:
        print_run(run, showing)
    finally:
        remark(f"Saved in {measured.folder}")
    if not run.complete or any(case.worker_lost for case in run.cases):
        remark(
            f"To measure the rest: fuseprof scenario --resume {shlex.quote(str(measured.folder))}"
        )
    if not run.complete:
        raise typer.Exit(130)
    if failed := [case for case in run.cases if case.status == "failed"]:
        first = f"{failed[0].variant}: {failed[0].reason}"
        complain("error", f"{len(failed)} of {len(run.cases)} cases failed. {first}.")
        raise typer.Exit(1)


def _to_resume(path: Path, given: Job, out: Path | None) -> tuple[Path, Job]:
    """A run goes on as it began. Options may be repeated, so the same command line will do."""
    file = find_run(path)
    job = load_run(file).job
    if job is None or file.name != RUN_FILE:
        raise InputError(f"{path} cannot be resumed. Name the folder of a run that was cut short.")
    if out and out.resolve() != file.parent.resolve():
        raise InputError("A resumed run stays in its folder. Leave out --out.")
    asked, began, unset = (
        asdict(each) | asdict(each.settings) for each in (given, job, Job(source=""))
    )
    for name in asked.keys() - {"settings", "device"}:
        if asked[name] not in (unset[name], began[name]):
            flag = {"source": "the scenario", "values": "--set"}.get(name, f"--{name}")
            raise InputError(
                f"{flag.replace('_', '-')} differs from what {path} began with. Leave it out, or "
                "make a new run."
            )
    if given.settings.device != Settings().device:
        job = replace(job, settings=replace(job.settings, device=given.settings.device))
    return file.parent, job
