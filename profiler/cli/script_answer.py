"""Saves and prints the answer of `run`, and adds to it what `--tune` or `--plan` has done."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from profiler import units
from profiler.cli.options import Showing
from profiler.cli.output import FormatName, complain, print_blocks, remark, stderr
from profiler.cli.runs import print_run
from profiler.errors import InputError
from profiler.files import shown_path
from profiler.jobs.loops.assembling import NO_ROOM, Assembled
from profiler.jobs.loops.markers import TuneRequest
from profiler.jobs.loops.script import Script
from profiler.runs.folder import save_file, save_run
from profiler.runs.tuning import ScriptTuning
from profiler.views.loop_page import slowest_case
from profiler.views.progress import status_line
from profiler.views.run_verdict import tuned_verdict
from profiler.views.script_tuning import loader_share, script_tuning_blocks
from profiler.views.tables import Detail

_PLAN_FILE = "plan.json"
_HOPELESS_WAIT = 0.5  # A script that waits this share of a step for its data gets no search.


class Answer:
    """Saving and printing are each tried, whatever becomes of the other.

    `typed` is the script's name with its arguments, for the commands that the page suggests.
    """

    def __init__(
        self, assembled: Assembled, folder: Path, format: FormatName, script: Script, typed: str
    ) -> None:
        self._assembled, self._run, self._folder = assembled, assembled.run, folder
        self._format, self._script, self._typed = format, script, typed
        self.is_stored, self._is_printed = False, True
        self._failure: str | None = None

    def give(self, has_plan: bool) -> None:
        """Gives the whole answer."""
        if has_plan:
            self._note_plan()
        self._store()
        self._print(self._page)
        self._say_where()

    def give_with_tuning(self, budget_s: float | None) -> None:
        """Gives the answer, has the script tuned, and adds that. JSON and CSV come at the end."""
        run, is_page = self._run, self._format in ("table", "markdown")
        run.tuning = ScriptTuning()
        self._store()
        if is_page:
            self._print(self._page)
        if (share := loader_share(slowest_case(run))) >= _HOPELESS_WAIT:
            why = (
                f"it waits for its data for {units.percent(share)} of a step, which no plan changes"
            )
            tuning = ScriptTuning(outcome="as written", reason=why)
        else:
            with status_line(stderr) as show:
                self._script.tune(TuneRequest(self._assembled.key, budget_s), show)
            tuning = self._found()
        run.tuning, run.tuned_step_us = tuning, tuning.step_us
        self._try_saving(lambda: save_run(self._folder, run, NO_ROOM))
        detail = Detail(folder=shown_path(self._folder), script=self._typed)
        blocks = [
            tuned_verdict(run, tuning, detail, []),
            *script_tuning_blocks(tuning, detail, False),
        ]
        self._print((lambda: print_blocks(blocks, self._format)) if is_page else self._page)
        self._say_where()

    def _found(self) -> ScriptTuning:
        tuning, plan = self._script.tuning_of(self._assembled.key)
        if plan and self._try_saving(lambda: save_file(self._folder, _PLAN_FILE, plan, NO_ROOM)):
            tuning.plan = _PLAN_FILE
        if tuning.outcome != "pending":
            return tuning
        ended = f"it ended before it could be {'timed with the plan' if plan else 'tuned'}"
        why = next((f"tuning failed: {it}" for it in self._script.faults()), ended)
        return replace(tuning, outcome="as written", reason=why)

    def _note_plan(self) -> None:
        run = self._run
        run.tuning, _ = self._script.tuning_of(self._assembled.key)
        if any(not it.reason for it in run.tuning.modules):
            run.tuning.outcome, run.tuned_step_us = "planned", run.step_us
        else:
            run.tuning.outcome = "as written"
            run.tuning.reason = "the plan fits no module that it has called so far"
            complain("warning", f"The script runs as written, since {run.tuning.reason}.")

    def _store(self) -> None:
        self.is_stored = self._try_saving(lambda: self._assembled.store(self._folder))

    def _try_saving(self, save: Callable[[], None]) -> bool:
        try:
            save()
        except InputError as error:
            self._failure = str(error)
            return False
        return True

    def _page(self) -> None:
        folder = self._folder if self.is_stored else None
        print_run(self._run, folder, Showing(format=self._format), self._typed)

    def _print(self, work: Callable[[], None]) -> None:
        try:
            if self._is_printed:
                work()
        except OSError as error:
            complain("error", f"Cannot print the answer: {error.strerror}. `fuseprof show` has it.")
            self._is_printed = False

    def _say_where(self) -> None:
        if self._failure:
            complain("error", self._failure)
        else:
            remark(f"Saved in {self._folder}")

    @property
    def is_whole(self) -> bool:
        """Whether all of it was saved and printed."""
        return self._is_printed and not self._failure
