"""The `run` command."""

import os
import shlex
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import Format, complain, remark
from profiler.cli.script_answer import Answer
from profiler.errors import InputError, check_seconds
from profiler.explain.findings import Finding
from profiler.jobs.loops.assembling import add_finding, assemble_run
from profiler.jobs.loops.script import Options, Script
from profiler.runs.command_line import shareable_command
from profiler.runs.folder import (
    RUN_FILE,
    create_folder,
    load_run,
    lock_folder,
    save_run,
    tidy_folder,
)
from profiler.units import printable

# Whatever follows the script's name is the script's.
RUN_SETTINGS = {"allow_interspersed_args": False}

_FILES_NAMED = 20
_NO_STEPS = (
    "No steps were seen. A step ends with an optimiser's update or, with no optimiser, a call of "
    "the outermost module, and at least three are needed. In any other loop, call profiler.step()."
)


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT.py [ARGS…]",
            help="Your script, or a launcher such as torchrun, and its arguments.",
        ),
    ],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1000, help="Steps to record. [default: about 5]"),
    ] = None,
    stop: Annotated[
        bool | None,
        typer.Option(
            "--stop/--to-end",
            help="End the script once it has been measured, or let it finish. [default: --to-end]",
            show_default=False,
        ),
    ] = None,
    tune: Annotated[
        bool,
        typer.Option(
            "--tune", help="Tune the script's models as it runs, and keep what is faster."
        ),
    ] = False,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With --tune, the time for the search.")
    ] = None,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Run the script with a plan.json, with no search."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. [default: under traces/]")
    ] = None,
    format: Format = "table",
) -> None:
    """Run your own script, and say where each step's time goes."""
    if os.name != "posix":
        raise InputError("Measuring needs Linux or macOS. On Windows, run it under WSL.")
    if stop and sys.platform != "linux":
        raise InputError("--stop needs Linux, to see which files are open. Leave it out.")
    program, plan_text = _program(command, module), _checked_plan(plan, tune, budget)
    name = _as_text(command[0] if module else Path(command[0]).name)
    words = ["python", *program[1:]] if program[0] == sys.executable else program
    notes = [shareable_command([*map(_as_text, words)])]
    # Under torchrun, rank 0 collects the other ranks' recordings, and reports for all.
    reports = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    answer: Answer | None = None
    folder, status = None, 0
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="fuseprof-", ignore_cleanup_errors=True)
        scratch_path = Path(stack.enter_context(scratch)).resolve()
        with ExitStack() as claim:
            if reports:
                existed, folder = bool(out and out.is_dir()), create_folder(out, Path(name).stem)
                claim.callback(
                    lambda: tidy_folder(
                        folder, keep_run=bool(answer and answer.is_stored), keep_folder=existed
                    )
                )
                claim.enter_context(lock_folder(folder))
            options = Options(steps, bool(stop), tune, plan_text, quiet=format != "table")
            script = stack.enter_context(Script(program, scratch_path, options))
            script.wait_until_measured()
            for fault in (faults := script.faults()):
                complain("warning", f"Recording failed: {fault}.")
            if script.status:
                notes.append(f"The script ended with status {script.status}.")
            if folder and (assembled := assemble_run(scratch_path, name, notes)):
                typed = shlex.join([*["-m"] * module, *map(_as_text, command)])
                answer = Answer(assembled, folder, format, script, typed)
                if tune:
                    answer.give_with_tuning(budget)
                else:
                    answer.give(has_plan=bool(plan))
                status = 0 if answer.is_whole else 2
            elif folder:
                # Whoever asks for --to-end by name wants the script's own status.
                status = 0 if stop is False else 2
                if not (faults or (script.status and script.out_of_memory())):
                    complain("error" if status and not script.status else "warning", _NO_STEPS)
        assembled = answer = None  # The script may run on for days, so the traces are freed.
        script.end_tuning()
        script.free_space()
        if stop and script.status is None:
            _stop(script, folder or out)
        elif folder and script.status is None:
            remark("The script runs on, no longer measured. --stop would end it here.")
        if finding := script.out_of_memory():
            _report_out_of_memory(finding, folder)
    raise typer.Exit(script.status or status)


def _program(command: list[str], module: bool) -> list[str]:
    """Returns the command that starts the script, which may be a launcher on the path."""
    first = command[0]
    if module or (os.access(first, os.R_OK) and not first.endswith(".sh")):
        return [sys.executable, *["-m"] * module, *command]
    beside_python = Path(sys.executable).parent
    if found := shutil.which(first) or shutil.which(first, path=beside_python):
        return [found, *command[1:]]
    raise InputError(
        f"Cannot read {first[:200]}. Give a script's path, a launcher's name, or -m MODULE."
    )


def _checked_plan(plan: Path | None, tune: bool, budget: float | None) -> bytes:
    """Returns the text of the plan, if one is given."""
    check_seconds("--budget", budget)
    if budget and not tune:
        raise InputError("--budget is for tuning. Add --tune.")
    if plan and tune:
        raise InputError(
            "--tune searches for a plan, and --plan has one. Leave out one of the two."
        )
    if not plan:
        return b""
    from profiler.tuning.plan_files import read_plan, to_json  # This imports torch.

    return to_json(read_plan(plan))


def _stop(script: Script, folder: Path | None) -> None:
    if obstacle := script.stop():
        if script.status is None:
            complain("warning", f"The script runs on. It was not safe to stop it: {obstacle}.")
        return
    remark("The script was stopped. No `finally` and no exit handler has run.")
    if files := script.written_files(folder):
        more = f" and {len(files) - _FILES_NAMED} more" if files[_FILES_NAMED:] else ""
        listed = ", ".join(files[:_FILES_NAMED])
        complain("warning", f"These files are from its first steps alone: {listed}{more}.")


def _report_out_of_memory(finding: Finding, folder: Path | None) -> None:
    complain("error", f"The script ran out of memory. {finding.message} {finding.advice}")
    if folder:
        with suppress(InputError):  # It may have failed before there was a run to save.
            save_run(folder, add_finding(load_run(folder / RUN_FILE), finding))


def _as_text(argument: str) -> str:
    return printable(os.fsencode(argument).decode(errors="replace"))
