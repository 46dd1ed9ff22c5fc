"""The commands that measure."""

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from profiler import units
from profiler.cli.options import (
    Backward,
    Measuring,
    Running,
    Showing,
    Values,
    Variants,
    parse_values,
    split,
)
from profiler.cli.output import complain, remark, stderr
from profiler.cli.runs import print_run
from profiler.errors import InputError
from profiler.runs.classic import layout_for
from profiler.runs.folder import RUN_FILE, find_run, is_abandoned, load_run, replace_file
from profiler.runs.records import Job, Params, Run, Settings, stored_source
from profiler.runs.tuning import Allowed
from profiler.views.progress import progress
from profiler.workload.sources.hub_files import PREFIX, absolute_hub_source, model_folder
from profiler.workload.sources.input_text import parse_inputs
from profiler.workload.sources.layer_text import parse_layers
from profiler.workload.sources.model_name import absolute_model_source
from profiler.workload.sources.scenario_file import absolute_scenario_source

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="[NAME=]SHAPE[:DTYPE]…", help="Such as 16x64x56x56 or ids=1x128:int64."
    ),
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
    backward: Backward = False,
    *,
    measuring: Measuring,
    showing: Showing,
) -> None:
    """Measure a scenario under each variant, and explain it."""
    if not (source or resume):
        raise InputError("Name a scenario (see `fuseprof list`), or a run with --resume.")
    given = parse_values(values)
    if backward and given.setdefault("pass", ["forward_backward"]) != ["forward_backward"]:
        raise InputError("--backward sets pass=forward_backward. Leave out one of the two.")
    _refuse_allow_in_training(measuring, backward)
    job = Job(
        source=stored_source(absolute_scenario_source(source)) if source else "",
        values=given,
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
    parse_layers(text)  # This reports a mistake without waiting for torch to load.
    job = Job(kind="layer", source=text, inputs=_inputs(inputs, more), variants=split(variants))
    _measure_user_model(job, running, measuring, showing)


def model(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="FILE.py:NAME, a .pt or .pt2 file, hf:ORG/NAME, or a torchvision or timm name.",
        ),
    ],
    inputs: Inputs = None,
    more: MoreInputs = None,
    method: Annotated[
        str,
        typer.Option(metavar="NAME", help="Such as decode. [default: forward]", show_default=False),
    ] = "",
    variants: Variants = "",
    *,
    running: Running,
    measuring: Measuring,
    showing: Showing,
) -> None:
    """Measure a model, module by module. Loading it runs its code."""
    shapes = _inputs(inputs, more)
    if source.startswith(PREFIX):
        model_folder(source := absolute_hub_source(source), _announce_download)
    else:
        source = absolute_model_source(source)
    job = Job(
        kind="model",
        source=stored_source(source),
        inputs=shapes,
        method=method,
        variants=split(variants),
    )
    _measure_user_model(job, running, measuring, showing)


def _announce_download(file: str, size: int | None) -> None:
    remark(f"Downloading {file} ({units.size(size)}) to Hugging Face's cache")


def _inputs(flagged: list[str] | None, more: list[str] | None) -> str:
    """Joins the inputs. In `--input A B`, the parser leaves B among the plain arguments."""
    if more and len(flagged or ()) != 1:
        raise InputError(
            f"{more[0][:80]!r} stands alone. Put --input before each shape, and a layer in quotes."
        )
    return " ".join(map(str, parse_inputs(" ".join([*(flagged or ()), *(more or ())]))))


def _refuse_allow_in_training(measuring: Measuring, backward: bool) -> None:
    if backward and Allowed.of(*measuring.allow or ()).dtype:
        raise InputError("A dtype in --allow is for inference. In training, use --autocast.")


def _measure_user_model(job: Job, running: Running, measuring: Measuring, showing: Showing) -> None:
    _refuse_allow_in_training(measuring, running.backward)
    job = replace(job, values=running.values(), settings=measuring.settings(showing.graph))
    _measure(job, None, measuring, showing)


def _measure(job: Job, resume: Path | None, measuring: Measuring, showing: Showing) -> None:
    from profiler.jobs import manager  # The commands that only read start sooner without it.

    if os.name != "posix":
        raise InputError("Measuring needs Linux or macOS. On Windows, run it under WSL.")
    placement = measuring.placement()

    def check_parameters(sets: list[Params]) -> None:
        if showing.format == "classic":
            layout_for(sets[0])
        if measuring.package and (
            any(it != sets[0] for it in sets) or sets[0].get("pass", "forward") != "forward"
        ):
            raise InputError(
                "--package is for one case of inference. Leave out lists and --backward."
            )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress(stderr) as on_progress:
        callbacks = manager.Callbacks(
            on_progress, lambda text: complain("warning", text), check_parameters
        )
        if resume:
            folder, job = _job_to_resume(resume, job, measuring.out)
            stored = manager.resume(folder, job, placement, callbacks)
        else:
            stored = manager.measure(job, measuring.out, placement, callbacks)
    run = stored.run
    try:
        print_run(run, stored.folder, showing)
    finally:
        remark(f"Saved in {stored.folder}")
    if not run.complete or any(case.can_retry for case in run.cases):
        remark(f"To measure the rest: fuseprof scenario --resume {shlex.quote(str(stored.folder))}")
    if not run.complete:
        raise typer.Exit(130)
    if failed := [case for case in run.cases if case.status == "failed"]:
        first = f"{failed[0].variant}: {failed[0].reason}"
        complain("error", f"{len(failed)} of {len(run.cases)} cases failed. {first}.")
        raise typer.Exit(1)
    if measuring.package:
        _hand_over_package(run, stored.folder, measuring.package)


def _hand_over_package(run: Run, folder: Path, target: Path) -> None:
    searches = [case.tuning for case in run.cases if case.tuning]
    if not (name := next((it.package for it in searches if it.package), None)):
        why = next((it.why_no_package for it in searches if it.why_no_package), None)
        complain("error", why or "There is no package, since nothing was tuned.")
        raise typer.Exit(1)
    try:
        replace_file(target, (folder / name).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. It is in {folder}.") from None
    remark(f"The package is {target}")


def _job_to_resume(path: Path, given: Job, out: Path | None) -> tuple[Path, Job]:
    """Returns a run's folder and job. Its options may be repeated, but not changed."""
    if path.is_dir() and is_abandoned(path):
        raise InputError(
            f"{path} was stopped before it measured anything. Give the first command again; "
            "its --out may name the same folder."
        )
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
