"""The plugin that TensorBoard finds through the package's entry point."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec
from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from profiler.api.reporting import Wanted, comparison_of, report_of
from profiler.board.listing import entry_name, find_entries
from profiler.errors import InputError
from profiler.runs.folder import is_being_measured
from profiler.units import printable
from profiler.views.html.rendering import Page, render

NAME, TORCH_PLUGIN = "fuseprof", "pytorch_profiler"


class FuseprofPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """Serves the list of runs and traces under the log folder, their reports and comparisons."""

    plugin_name = NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        # --logdir_spec leaves it empty, which must not come to mean the working folder.
        self._folder = Path(context.logdir).expanduser().resolve() if context.logdir else None
        # Pages are made one at a time, since a large trace takes much memory.
        self._rendering = threading.Lock()
        # TensorBoard opens its first active tab. That must not be the deprecated one, which
        # shows nothing without a network. It can still be picked from the inactive ones.
        if earlier := (context.plugin_name_to_instance or {}).get(TORCH_PLUGIN):
            was_active = earlier.is_active
            earlier.is_active = lambda: not self.is_active() and was_active()

    def is_active(self) -> bool:
        """Tells TensorBoard to show the tab if there is anything to show."""
        return bool(self._folder and any(find_entries(self._folder)))

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        """Tells TensorBoard which script draws the tab."""
        return base_plugin.FrontendMetadata(
            es_module_path="/index.js", tab_name=NAME, disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        """Returns the tab's routes."""
        routes = {"/index.js": self._script, "/entries": self._listing, "/report": self._report}
        return {path: Request.application(route) for path, route in routes.items()}

    def _entries(self) -> dict[str, tuple[str, Path]]:
        if not (folder := self._folder):
            return {}
        return {entry_name(file, folder): (kind, file) for kind, file in find_entries(folder)}

    def _script(self, request: Request) -> Response:
        return _respond((files(__package__) / "index.js").read_bytes(), "text/javascript")

    def _listing(self, request: Request) -> Response:
        entries = [
            {"path": name, "kind": kind, "modified": _state(file)[0]}
            for name, (kind, file) in self._entries().items()
        ]
        return _respond(msgspec.json.encode(entries), "application/json")

    def _report(self, request: Request) -> Response:
        """The requested paths are looked up in the listing, and never opened directly."""
        entries, against = self._entries(), request.args.get("against")
        names = [*([against] if against else []), request.args.get("path", "")]
        if not entries.keys() >= {*names}:
            return _respond("There is no such run or trace in the log folder.", status=404)
        try:
            with self._rendering:
                picked = [entries[name] for name in names]
                versions = tuple(starmap(_version, picked))
                page = _page(tuple(file for _, file in picked), self._folder, versions)
        except InputError as error:
            return _respond(printable(str(error)), status=422)
        response = _respond(page.html, "text/html")
        response.headers["Content-Security-Policy"] = page.policy
        return response


def _state(file: Path) -> tuple[float, float, int]:
    """This changes with the file, even where a copy keeps the time of its original."""
    with suppress(OSError):  # It may have been deleted since it was listed.
        facts = file.stat()
        return facts.st_mtime, facts.st_ctime, facts.st_size
    return 0, 0, 0


def _version(kind: str, file: Path) -> object:
    read = sorted(file.parent.iterdir()) if kind == "run" else [file]
    return *map(_state, read), is_being_measured(file.parent)


@lru_cache(maxsize=8)
def _page(picked: tuple[Path, ...], folder: Path, versions: object) -> Page:
    """Renders one file's report, or the comparison of two."""
    if len(picked) > 1:
        return render(comparison_of(picked[0], picked[1], served_from=folder))
    return render(report_of(picked[0], Wanted(), served_from=folder))


def _respond(body: str | bytes, mimetype: str = "text/plain", status: int = 200) -> Response:
    headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(body, status, headers, mimetype)
