"""Records part of the caller's own program."""

import tempfile
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

from profiler.api.results import RunResult
from profiler.errors import InputError
from profiler.jobs.loops.assembling import add_finding, assemble_run
from profiler.jobs.loops.block import BlockRecorder
from profiler.jobs.memory.failure import explain_out_of_memory
from profiler.runs.folder import create_folder, tidy_folder


class Recording:
    """The context manager that `record` returns."""

    def __init__(self, out: Path | None) -> None:
        self._out, self._stack = out, ExitStack()
        self._result: RunResult | None = None

    @property
    def result(self) -> RunResult:
        """What was recorded. It is there once the block has ended, even by an exception."""
        if self._result is None:
            raise InputError("There is no result yet. Read it after the `with` block.")
        return self._result

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if out := self._out:
                existed = out.is_dir()
                create_folder(out, "recording")
                stack.callback(
                    lambda: tidy_folder(out, keep_run=bool(self._result), keep_folder=existed)
                )
            self._recorder = BlockRecorder(self._scratch)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        with self._stack:
            self._recorder.finish()
            if assembled := assemble_run(self._scratch, "recording", []):
                if error and (finding := explain_out_of_memory(error)):
                    add_finding(assembled.run, finding)
                    error.add_note(f"fuseprof: {finding.message} {finding.advice}")
                self._result = RunResult(assembled.run, self._out)
                if self._out:
                    assembled.store(self._out)


def record(out: str | PathLike[str] | None = None) -> Recording:
    """Record a `with` block. Nothing is written unless `out` names a folder.

    A step ends with `profiler.step()`, or else with an optimiser's update, or else with the block.
    """
    return Recording(None if out is None else Path(out))
